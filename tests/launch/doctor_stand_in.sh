#!/bin/bash
# A site.wrapper that answers in place of `mlhpc doctor`, and hands any other command on.
# DOCTOR_<node> gives a node a fault: slow, hangs or dies.
[[ " $* " == *" doctor "* ]] || exec "$@"
nodes=${*}
nodes=${nodes#*--nodes=}
IFS=, read -ra nodes <<<"${nodes%% *}"
own=DOCTOR_$(hostname)
[[ ${!own} == dies ]] && kill -KILL $$
slow=
for node in "${nodes[@]}"; do
    fault=DOCTOR_$node
    [[ ${!fault} == hangs ]] && exec sleep 3600
    [[ ${!fault} == dies ]] && exit 3
    [[ ${!fault} == slow ]] && slow=$node
done
[[ $(hostname) == "${nodes[0]}" ]] || exit 0
echo "a module's banner"
if [[ $slow ]]; then
    check="{\"name\": \"compute\", \"status\": \"fail\", \"detail\": \"$slow is slow\", \"exclude\": [\"$slow.example\"]}"
    echo "{\"ok\": false, \"exclude\": [\"$slow.example\"], \"clock_skew_seconds\": 9, \"checks\": [$check]}"
    exit 1
fi
echo '{"ok": true, "exclude": [], "clock_skew_seconds": 0.25, "checks": []}'

#!/bin/bash
# A throw-away Slurm cluster: cluster.sh FOLDER NODES COMMAND...
#
# COMMAND runs on the login node, and every daemon ends with it. Nodes n1, n2, ... each have a host name, an address
# and a /dev/shm of their own, and declare 16 CPUs and 4 GPUs. The network exists only inside the cluster's namespace.
# NODE_HARDWARE declares other hardware, in the words of slurm.conf.
# FOLDER/on-node stands in for ssh. Needs root, iproute2, munge, slurmctld, slurmd and slurm-client.
set -euo pipefail

if [[ $$ != 1 ]]; then
    exec unshare --fork --kill-child --pid --mount-proc --mount --net --uts bash "$0" "$@"
fi
home=$1 count=$2
shift 2
subnet=10.61.0
hardware=${NODE_HARDWARE:-CoresPerSocket=16 ThreadsPerCore=1 Gres=gpu:4}
export SLURM_CONF=$home/slurm.conf

make_login_node() {
    hostname login
    mount -t tmpfs tmpfs /run
    mkdir -p /run/munge /run/fake-gpus "$home/state"
    ip link set lo up
    ip link add switch type bridge
    ip address add "$subnet.250/24" dev switch
    ip link set switch up
    printf '127.0.0.1 localhost\n%s.250 login\n' "$subnet" >"$home/hosts"
    for ((i = 1; i <= count; i++)); do
        echo "$subnet.$i n$i" >>"$home/hosts"
    done
    mount --bind "$home/hosts" /etc/hosts
    for gpu in {0..3}; do
        mknod "/run/fake-gpus/$gpu" c 1 3
    done
    mungekey --create --keyfile=/run/munge/key
    munged --force --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
}

configure() {
    # Memory is a consumable resource, as at most sites: a step that takes it all blocks its neighbours.
    printf '%s\n' >"$SLURM_CONF" \
        ClusterName=trial SlurmctldHost=login SlurmUser=root AuthInfo=cred_expire=10 \
        "StateSaveLocation=$home/state" "SlurmctldLogFile=$home/controller.log" SlurmctldPidFile=/run/controller.pid \
        "SlurmdSpoolDir=$home/%n/spool" "TmpFS=$home/%n/tmp" "SlurmdLogFile=$home/%n/log" SlurmdPidFile=/run/%n.pid \
        SlurmdParameters=config_overrides ProctrackType=proctrack/linuxproc TaskPlugin=task/none \
        SelectType=select/cons_tres SelectTypeParameters=CR_Core_Memory \
        SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,sched_interval=1 \
        KillWait=10 MessageTimeout=60 ReturnToService=0 \
        "NodeName=n[1-$count] Sockets=1 RealMemory=32000 $hardware" \
        "PartitionName=batch Nodes=ALL Default=YES State=UP"
    if [[ $hardware == *Gres=* ]]; then
        echo GresTypes=gpu >>"$SLURM_CONF"
        echo 'Name=gpu File=/run/fake-gpus/[0-3]' >"$home/gres.conf"
    fi
    echo CgroupPlugin=cgroup/v1 >"$home/cgroup.conf"
    cat >"$home/on-node" <<'SCRIPT'
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
node=$1
shift
exec nsenter --target "$(cat "/run/$node.pid")" --net --uts --ipc --mount --wd="$PWD" sh -c "$*"
SCRIPT
    chmod +x "$home/on-node"
}

boot() {
    local node=n$1
    mkdir -p "$home/$node/spool" "$home/$node/tmp"
    ip netns add "$node"
    ip link add "to-$node" master switch up type veth peer name eth0 netns "$node"
    printf 'link set lo up\naddress add %s/24 dev eth0\nlink set eth0 up\n' "$subnet.$1" | ip -netns "$node" -batch -
    ip netns exec "$node" unshare --uts --ipc sh -c "hostname $node && mount -t tmpfs tmpfs /dev/shm && slurmd"
}

make_login_node
configure
slurmctld -c
for ((i = 1; i <= count; i++)); do
    boot "$i"
done
until [[ $(sinfo --noheader --states=idle --format=%D) == "$count" ]]; do
    if ((SECONDS > 120)); then
        echo "the nodes did not come up; see the logs in $home" >&2
        exit 1
    fi
    sleep 0.2
done
# This shell stays, to reap the daemons' orphans.
"$@"
exit

import dataclasses
import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.core.config import schema
from mlhpc.core.data.cache import command as cache_command
from mlhpc.errors import InputError
from mlhpc.formats.redaction import Redactor
from mlhpc.launch.config.settings import Site


@pytest.mark.parametrize(
    "line",
    [
        "module load gcc/12 cuda || exit 2",
        "ulimit -s unlimited",
        "export SLURM_CPU_BIND=cores CRAY_ACCEL_TARGET=nvidia80 NCCL_IB_PKEY=0x8001",
        "spack load py-torch/5kq2lcx7mbw3hpzq4 && sudo sysctl vm.drop_caches=3",
        "export NCCL_NET_PLUGIN=aws-ofi-nccl-1_7_4 PATH=/opt/gcc-12-5kq2lcx7mbw3hpzq4xk2/bin",
        "source /opt/venv/bin/activate && conda activate bench",
        'export NCCL_IB_HCA=mlx5_0,mlx5_1 OMP_PROC_BIND=close SCRATCH="$HOME/scratch" HUB_TOKEN=$MINE',
        "sync; sudo sh -c 'echo 3 > /proc/sys/vm/drop_caches'",
        "srun --mem=0 --cpu-bind=map_cpu:0,16 --partition gpu --export=ALL,NCCL_DEBUG=INFO numactl --interleave=all",
        "mpiexec -genv FI_PROVIDER cxi -x PATH --mca btl ^openib --bind-to core",
        "/opt/bin/mlhpc train oc20 --config mine.yaml hparams.lr_milestones=[1,2] submission.org=Acme",
    ],
)
def test_what_a_reviewer_needs_is_kept(line):
    redactor = Redactor()
    assert redactor.shell(line, "site.setup") == line and not redactor.withheld


@pytest.mark.parametrize(
    "line",
    [
        "export ANY=@@",
        "export NCCL_PLUGIN_TOKEN=@@",
        "ANY='x @@' python",
        "@@",
        "echo @@ | docker login -u me --password-stdin",
        "docker login -p@@",
        "sshpass -p @@ ssh",
        "srun --export=ALL,NCCL_DEBUG=INFO,ANY=@@",
        "apptainer --env NCCL_DEBUG=INFO,ANY=@@",
        "apptainer --env=ANY=@@",
        "mpiexec -genv ANY @@",
        "tool --any=@@",
        'bash -c "tool @@"',
        "echo 'unbalanced @@",
        "export ANY=$(echo @@)",
        "echo @@==",
        "licence-tool activate @@",
        "keyring load @@",
        "export NCCL_PLUGIN_AUTH=@@",
        *(
            f"export NVIDIA_{name}=@@"
            for name in ("ACCESSKEY", "AUTHORIZATION", "CREDS", "PW", "LICENSE", "WEBHOOK_URL")
        ),
        "cd /scratch  # the password is @@",
        "mlhpc train oc20 'cache.command=tool @@'",
        "mlhpc launch tts oc20 +site.env.ANY=@@",
        "mlhpc launch tts oc20 site.env={ANY:@@}",
    ],
)
@pytest.mark.parametrize("secret", ["hunter", "Zm9v+Ym/Fy9"])
def test_a_value_that_is_not_known_to_be_harmless_is_withheld_under_any_name(line, secret):
    redactor = Redactor()
    cleaned = redactor.shell(line.replace("@@", secret), "site.setup")
    assert secret not in cleaned + str(redactor.withheld) and redactor.withheld


@pytest.mark.parametrize("line", ["export TORCH_HUB_ID=@@", "tool -A @@", "tool --config=@@", "set ANY @@"])
def test_a_random_key_is_withheld_even_where_a_harmless_value_is_expected(line):
    assert "Zq9x" not in Redactor().shell(line.replace("@@", "Zq9xT4mPa7Lk2Vb8"), "site.setup")


def test_every_setting_of_a_site_is_cleaned():
    keys = [key for key, kind, _ in schema.walk(Site, "site.") if not dataclasses.is_dataclass(kind)]
    for key in keys:
        for value in ("ANY=hunter", ["--any", "ANY=hunter"], "me:hunter@registry.example"):
            assert "hunter" not in str(Redactor().settings(value, key)), key


def test_yaml_keeps_the_spelling_of_other_values_and_expands_no_alias():
    bomb = "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60))
    text = f"a0: &a0 [1]\n{bomb}time: 2:00:00\nenv: {{PIN: 123456789, NCCL_DEBUG: WARN}}\n"
    cleaned = Redactor().file("site.yaml", text)
    assert "time: 2:00:00\n" in cleaned and yaml.safe_load(cleaned)["env"] == {"PIN": "WITHHELD", "NCCL_DEBUG": "WARN"}


def test_an_ordinary_word_is_withheld_from_messages_but_not_from_code():
    redactor = Redactor()
    redactor.settings({"site": {"env": {"DTYPE": "bfloat16", "HUB_TOKEN": "abcd1234"}}})
    assert redactor.text("x.to(bfloat16, 'abcd1234')") == "x.to(bfloat16, 'WITHHELD')"
    assert redactor.message("bad value bfloat16") == "bad value WITHHELD"


@given(st.text(alphabet=" \t\n'\"\\$=,;#-()ax", max_size=30))
def test_any_text_can_be_cleaned_as_a_script_and_gives_away_no_quoted_value(text):
    assert "hunter2" not in Redactor().file("job.sh", f"{text}\nexport ANY={shlex.quote(text + 'hunter2')}")


@pytest.mark.parametrize("command", ["false hunter2", "sh -c 'echo no access for $0 >&2; exit 1' hunter2"])
def test_a_failed_cache_command_does_not_quote_its_arguments(command):
    with pytest.raises(InputError, match="exited with status 1") as error:
        cache_command.run(command, 60, lambda: False)
    assert "hunter2" not in str(error.value)

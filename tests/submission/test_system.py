"""`mlhpc system`, with stand-ins for the programs that it asks."""

import json
import os
import platform

import pytest
from mlperf_logging.system_desc_checker import system_desc_checker

LSCPU = "Model name:  Xeon 8368\nCore(s) per socket: 38\nSocket(s): 2\nCPU max MHz: 3400.0000\nL2 cache: 95 MiB"
GPU = "NVIDIA A100-SXM4-40GB, 40960 MiB, 1410 MHz, 4, 16"
SINFO = """\
c1|c1|cpu*|(null)|idle|2|64|2|256|262144
g1|g1|gpu|gpu:a100:4(S:0-1),nvme:1|mix|2|32|2|128|524288
g2|{host}|gpu|gpu:a100:4(S:0-1),nvme:1|mix|2|32|2|128|524288
g2|{host}|debug|gpu:a100:4(S:0-1),nvme:1|mix|2|32|2|128|524288"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Only the programs given here exist."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)

    def install(**outputs):
        for name, text in outputs.items():
            path = tmp_path / "bin" / name.replace("_", "-")
            path.write_text(f"#!/bin/sh\necho '{text}'\n" if text else "#!/bin/sh\nexit 1\n")
            path.chmod(0o755)

    return install


def test_one_node_describes_itself_to_the_official_checkers_satisfaction(tmp_path, cli, programs):
    programs(lscpu=LSCPU, nvidia_smi=f"{GPU}\n{GPU}", sinfo=None)
    text = cli("system", "--out", tmp_path / "system.json", "submitter=ACME").out
    system = json.loads((tmp_path / "system.json").read_text())
    assert system_desc_checker.check_system_desc(str(tmp_path / "system.json"), "hpc", "3.0.0")[0]
    assert [system[name] for name in ("number_of_nodes", "host_processors_per_node", "accelerators_per_node")] == [
        *"122"
    ]
    assert (system["host_processor_model_name"], system["accelerator_host_interconnect"]) == (
        "Xeon 8368",
        "PCIe 4.0 x16",
    )
    assert "cooling" in text and "submitter" not in text and "accelerator_model_name" not in text


def test_amd_accelerators_are_counted(cli, programs):
    programs(rocm_smi="device,Card Series,Card Vendor\ncard0,Instinct MI250X,AMD\ncard1,Instinct MI250X,AMD")
    system = json.loads(cli("system").out)
    assert (system["accelerators_per_node"], system["accelerator_model_name"]) == ("2", "Instinct MI250X")


def test_a_login_nodes_hardware_is_not_taken_for_the_compute_nodes(cli, programs):
    programs(lscpu=LSCPU, sinfo=SINFO.format(host="g2"), scontrol="ClusterName   = anvil")
    answer = cli("system", "--partition", "gpu", "--json").json
    names = (
        "system_name",
        "number_of_nodes",
        "accelerators_per_node",
        "accelerator_model_name",
        "host_memory_capacity",
    )
    assert [answer["system"][name] for name in names] == ["anvil", "2", "4", "a100", "512 GiB"]
    assert "host_processor_model_name" in answer["unanswered"] and "not one of them" in answer["note"]
    assert cli("system", "--json").json["system"]["accelerators_per_node"] == "0"
    assert "did you mean gpu" in cli("system", "--partition", "gpus", status=2).err


def test_within_a_job_the_size_is_the_jobs_and_the_hardware_the_nodes(cli, programs, monkeypatch):
    programs(lscpu=LSCPU, nvidia_smi=GPU, sinfo=SINFO.format(host=platform.node()), scontrol="g2")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "g2")
    system = cli("system", "--json").json["system"]
    assert (system["number_of_nodes"], system["accelerators_per_node"]) == ("1", "4")
    assert (system["accelerator_model_name"], system["host_processor_model_name"]) == (GPU[:21], "Xeon 8368")


def test_a_persons_answers_outlive_the_next_call(tmp_path, cli, programs):
    path = tmp_path / "system.json"
    path.write_text('\ufeff{"cooling": "water, 40°C", "number_of_nodes": 16, "system_type": "datacenter"}', "utf-8")
    cli("system", "--out", path, "status=cloud")
    system = json.loads(path.read_text())
    names = ("cooling", "number_of_nodes", "system_type", "status")
    assert [system[name] for name in names] == ["water, 40°C", "16", "datacenter", "cloud"]


@pytest.mark.parametrize(
    ("word", "cause"),
    [("coolng=air", "did you mean cooling"), ("number_of_nodes=0", "not a count"), ("out.json", "FIELD=VALUE")],
)
def test_a_bad_answer_is_refused(cli, programs, word, cause):
    assert cause in cli("system", word, status=2).err


@pytest.mark.parametrize("content", ["{broken", '{"another": "file"}'])
def test_another_file_is_never_replaced(tmp_path, cli, programs, content):
    (tmp_path / "file").write_text(content)
    cli("system", "--out", tmp_path / "file", status=2)
    assert (tmp_path / "file").read_text() == content

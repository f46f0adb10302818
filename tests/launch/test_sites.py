"""What a site file can say, and launchers other than Slurm. PALS, PBS, LSF, Flux and Apptainer are stand-ins."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from mlhpc.cluster import slurm
from mlhpc.core.config import loader, registry
from mlhpc.errors import InputError
from mlhpc.formats import launch_record
from mlhpc.launch.backends import container, mpi
from mlhpc.launch.config import resources
from mlhpc.launch.supervisor.output import quotes
from mlhpc.utils import variables
from tests.support.launches import (
    APPTAINER,
    SAMPLES,
    STAND_IN,
    asked,
    here,
    launch,
    outcomes,
    reason,
    seen,
    stand_in,
)

pytestmark = pytest.mark.usefixtures("nowhere")
ONE = ["launch.instances=1", "device=cpu"]
# It takes the flags and sets the variables that HPE documents, and as under PMIx it does not set PMI_SIZE.
PALS = """
[[ $1 == --version ]] && exec echo "mpiexec version 1.3.4 revision 0f1e2d3c built Jan 1 2024"
[[ "$1 $3 $5 $7 $8" == "-n --hosts --ppn --cpu-bind none" ]] || exit 9
echo "$4" > "$0.txt"
for ((rank = 0; rank < $2; rank++)); do
    PALS_APID=$$ PALS_RANKID=$rank PALS_LOCAL_RANKID=$((rank % $6)) PMI_RANK=$rank "${@:9}" &
done
wait
"""


def test_variables_are_expanded_for_each_rank_and_all_else_stays_text(out, tmp_path):
    odd = "$(touch pwned) `touch pwned` 'a' \"b\" $lower ${X:-y}"
    apptainer = stand_in(tmp_path / "bin/apptainer", APPTAINER)
    site = {"kind": "local", "python": sys.executable, "data": {"stage_dir": "$DISK/$(touch pwned)/stage"}}
    site["env"] = {"DISK": "$OUTER/disk", "STAND_IN_NOTE": f"${{LOCAL_RANK}} $DISK [$UNSET] $$OUTER {odd}"}
    site["container"] = {"runtime": "apptainer", "image": "image", "args": ["--env=$OUTER"]}
    site["container"]["mounts"] = ["$OUTER/`touch pwned`:/'in'"]
    (tmp_path / "site.yaml").write_text(json.dumps(site))
    environment = {"OUTER": "/o", "PATH": f"{apptainer.parent}:{os.environ['PATH']}"}
    launch("throughput", out, "site=site.yaml", *STAND_IN, *ONE, "launch.ranks=2", env=environment, status=1)
    assert [seen(out, 0, rank)["STAND_IN_NOTE"] for rank in (0, 1)] == [
        f"{rank} /o/disk [] $OUTER {odd}" for rank in (0, 1)
    ]
    given = set(apptainer.with_suffix(".txt").read_text().splitlines())
    assert {"--bind=/o/`touch pwned`:/'in'", "--bind=/o/disk:/o/disk", "--env=$OUTER"} <= given
    assert not list(tmp_path.rglob("pwned"))
    assert asked(file=out / "launch.yaml").site.env == site["env"]


def test_a_mount_names_the_variable_that_its_node_lacks(out):
    words = ["site.container={runtime: apptainer, image: image, mounts: [$NO_SUCH/x]}"]
    launch("throughput", out, *words, *ONE, status=1)
    assert "uses $NO_SUCH, which is not set on" in reason(out, 0)


def test_pyxis_gets_its_mounts_expanded_and_refuses_those_that_differ_by_node(monkeypatch):
    monkeypatch.setenv("USER", "me")
    words = ["site=nvidia", "out=/scratch/$OUT"]
    options = container.srun_options(asked(*words, "data.stage_dir=/mnt/bb/$USER/mlhpc", "data.dir=/d/$USER"))
    assert options[1] == "--container-mounts=/scratch:/scratch,/d/$USER:/d/$USER,/mnt/bb/me:/mnt/bb/me"
    with pytest.raises(InputError, match=r"\$SLURMD_NODENAME cannot be in one"):
        container.mounts(asked(*words, "data.stage_dir=/l/$SLURMD_NODENAME"))


@pytest.mark.parametrize(
    ("given", "stored", "folder"),
    [("$DISK/x", "$DISK/x", "/l/x"), ("${DISK}x", "${DISK}x", "/lx"), ("x/$$DISK", "{}/$$A/x/$$DISK", "{}/$A/x/$DISK")],
)
def test_a_staging_folder_is_stored_with_its_variables(tmp_path, monkeypatch, given, stored, folder):
    (tmp_path / "$A").mkdir()
    monkeypatch.chdir(tmp_path / "$A")
    monkeypatch.setenv("DISK", "/l")
    cosmoflow = registry.find("cosmoflow")
    Path("config.yaml").write_text(loader.dump("cosmoflow", loader.load(cosmoflow, None, [f"data.stage_dir={given}"])))
    data = loader.load(cosmoflow, Path("config.yaml")).data
    assert (str(data.stage_dir), str(data.stage_folder())) == tuple(
        text.replace("{}", str(tmp_path)) for text in (stored, folder)
    )


def test_a_dollar_in_the_first_releases_files_stays_a_dollar(tmp_path):
    old = "/a/$HOME/${HOME}/$$"
    site = {"env": {"A": old}, "container": {"runtime": "apptainer", "image": "i", "mounts": [old]}}
    (tmp_path / "launch.yaml").write_text(json.dumps({"format": 1, "data": {"stage_dir": old}, "site": site}))
    request = asked(file=tmp_path / "launch.yaml")
    for text in (request.site.env["A"], request.site.container.mounts[0], str(request.settings.data.stage_dir)):
        assert variables.expand(text, os.environ) == old
    record = json.loads((SAMPLES / "sweep-1/ranks-2/launch.json").read_text())
    record["settings"]["data.stage_dir"] = old
    (tmp_path / "launch.json").write_text(json.dumps(record))
    assert launch_record.read(tmp_path).settings["data.stage_dir"] == request.identity()["data.stage_dir"]


@pytest.mark.parametrize(
    ("request_by", "lines"),
    [
        ("gres", ["--gres=gpu:4"]),
        ("gpus-per-node", ["--gpus-per-node=4"]),
        ("gpus-per-task", ["--gpus-per-task=1"]),
        ("none", []),
    ],
)
def test_gpus_are_asked_for_as_the_site_wants(request_by, lines):
    words = ["site=slurm", "site.gpus_per_node=4", "launch.ranks=8", f"site.gpu_request={request_by}", "--dry-run"]
    script = here("launch", "tts", "cosmoflow", *words).stdout
    assert [word for word in script.split() if word.startswith(("--gres", "--gpus"))] == lines


@pytest.mark.parametrize(
    ("arguments", "cpus"),
    [("--mem=0", 14), ("--threads-per-core=1", 7), ("--threads-per-core 1", 7), ("--hint=nomultithread", 7)],
)
def test_a_job_that_leaves_second_threads_idle_has_its_cores_for_cpus(monkeypatch, arguments, cpus):
    monkeypatch.setattr(slurm, "nodes", lambda: [slurm.Node("n", "n", "p", True, "gpu:8", True, 1, 56, 2, 112, 1)])
    request = asked("site=slurm", f"site.sbatch_args={arguments}")
    assert resources.lay_out(request, resources.find(request, for_script=True)).cpus_per_rank == cpus


@pytest.mark.parametrize("variable", ["PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "FLUX_URI"])
def test_an_allocations_nodes_are_found_unless_the_site_names_some(tmp_path, monkeypatch, variable):
    (tmp_path / "nodes").write_text("x1\nx1\nx2\nx3\nx3\n")
    stand_in(tmp_path / "flux", '[[ $* == "getattr hostlist" ]] && echo "x[1-3]"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv(variable, str(tmp_path / "nodes"))
    for words, hosts in (([], "x1 x2 x3"), (["site.exclude=x2"], "x1 x3"), (["site.hosts=y"], "y")):
        assert resources.find(asked("site=mpi", *words), False).hosts == tuple(hosts.split())
    assert resources.find(asked("site=mpi", "launch.spare_nodes=1"), False).nodes == 2


def test_in_a_pbs_job_the_ranks_start_through_pals(out, tmp_path):
    (tmp_path / "nodes").write_text("x1.hsn.example\nx2.hsn.example\n")
    words = [
        "site=mpi",
        f"site.mpiexec={stand_in(tmp_path / 'mpiexec', PALS)}",
        "site.gpus_per_node=2",
        "launch.ranks=4",
    ]
    launch("throughput", out, *words, *STAND_IN, *ONE, env={"PBS_NODEFILE": str(tmp_path / "nodes")}, status=1)
    assert outcomes(out) == ["success"] and [seen(out, 0, rank)["LOCAL_RANK"] for rank in range(4)] == list("0101")
    assert (tmp_path / "mpiexec.txt").read_text() == "x1.hsn.example,x2.hsn.example\n"


def test_a_launcher_that_starts_other_ranks_than_asked_for_fails_the_run(out, tmp_path):
    program = stand_in(tmp_path / "mpiexec", '[[ $1 == --version ]] || exec "${@:7}"')
    launch("throughput", out, "site=mpi", f"site.mpiexec={program}", "launch.ranks=2", *STAND_IN, *ONE, status=1)
    assert outcomes(out) == ["failed"] and "asked for 2 ranks, but this process is one of 1" in reason(out, 0)


def test_the_environments_own_mpiexec_comes_before_that_on_the_path(tmp_path, monkeypatch):
    own, other = (stand_in(tmp_path / folder / "mpiexec", "") for folder in ("env", "usr"))
    monkeypatch.setattr(sys, "executable", str(own.with_name("python")))
    assert mpi.find_mpiexec("mpiexec", str(other.parent)) == str(own)
    own.unlink()
    assert mpi.find_mpiexec("mpiexec", str(other.parent)) == str(other)


def test_an_mpiexec_of_the_wanted_kind_or_of_pals_comes_before_the_environments_own(tmp_path, monkeypatch):
    says = {"env": "HYDRA build details", "usr": "Open MPI 5", "cray": "mpiexec version 1.2.12 revision 5a"}
    own, other, pals = (stand_in(tmp_path / folder / "mpiexec", f"echo {text}") for folder, text in says.items())
    monkeypatch.setattr(sys, "executable", str(own.with_name("python")))
    for kind, program in ((None, pals), ("pals", pals), ("openmpi", other), ("mpich", own)):
        assert mpi.find_mpiexec("mpiexec", f"{other.parent}:{pals.parent}", kind) == str(program)


@pytest.mark.parametrize(
    ("program", "argument", "said"),
    [
        ("mpiexec", "--bad", "unrecognized argument bad"),
        ("mpirun.openmpi", "--allow-run-as-root --mca ess bad", "A requested component was not found"),
    ],
)
def test_the_reason_quotes_what_a_failed_launcher_said_first(out, program, argument, said):
    found = shutil.which(program, path=f"{Path(sys.executable).parent}:{os.defpath}") or pytest.skip(f"needs {program}")
    launch("throughput", out, "site=mpi", f"site.mpiexec={found}", f"site.mpiexec_args={argument}", *ONE, status=1)
    assert said in reason(out, 0)


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (
            ["Loading", "-" * 74, "There are not enough", "slots.", "", "Advice.", "-" * 74],
            "There are not enough slots.",
        ),
        (["srun: error: Invalid gres", "srun: error: Unable to create step"], "srun: error: Invalid gres"),
        (["FATAL: no image", "srun: error: n1: task 0: Exited with exit code 255"], "FATAL: no image"),
        (["pals: Failed to get host list", "Usage: mpiexec [options]"], "pals: Failed to get host list"),
        (["== NVIDIA ==", "bye"], "bye"),
    ],
)
def test_a_complaint_is_told_from_the_banner_around_it(tmp_path, lines, complaint):
    (tmp_path / "output").write_text("\n".join(lines))
    assert quotes(tmp_path / "output").complaint == complaint


def test_a_single_run_gets_a_folder_of_its_own_and_never_overwrites_one(tmp_path):
    words = ["launch", "run", "cosmoflow", *STAND_IN, "device=cpu"]
    assert asked(metric="run").out != asked(metric="run").out
    assert "the stand-in refuses" in here(*words, "out=one", "site.env.STAND_IN_one=refuses", status=2).stderr
    assert json.loads(here(*words, "out=one", "--json").stdout)["status"] == "success"
    assert "already holds a run" in here(*words, "out=one", status=2).stderr


@pytest.mark.parametrize(("command", "status"), [("run", 3), ("throughput", 1)])
def test_a_secret_that_a_failing_wrapper_quotes_stays_out_of_the_jobs_log(command, status, tmp_path):
    wrapper = stand_in(tmp_path / "wrapper", 'echo "error: $2 and $ANY were rejected"; exit 1')
    words = [f"site.wrapper={wrapper} --token s3cr3t-of-mine", "site.env.ANY=a1b2c3d4e5f6a7b8c9", "launch.instances=1"]
    done = here("launch", command, "cosmoflow", *words, "device=cpu", f"out={tmp_path / 'out'}", status=status)
    said = done.stdout + done.stderr
    assert "WITHHELD and WITHHELD were rejected" in said and "s3cr3t" not in said and "a1b2c3" not in said


def test_a_single_run_keeps_the_users_own_output_file(tmp_path):
    (tmp_path / "output.txt").write_text("mine\n")
    here("launch", "run", "cosmoflow", *STAND_IN, "device=cpu", f"out={tmp_path}")
    assert (tmp_path / "output.txt").read_text().startswith("mine\n")


def test_open_mpi_passes_the_job_scripts_library_settings_to_the_other_nodes(out):
    words = ["site=mpi", f"site.mpiexec={sys.executable}", "site.mpiexec_kind=openmpi", *ONE, "--dry-run"]
    environment = {"NCCL_SOCKET_IFNAME": "hsn", "FI_PROVIDER": "cxi", "CUDA_VISIBLE_DEVICES": "1"}
    said = here("launch", "throughput", "cosmoflow", f"out={out}", *words, env=environment).stdout
    assert "-x NCCL_SOCKET_IFNAME" in said and "-x FI_PROVIDER" in said and "-x CUDA" not in said

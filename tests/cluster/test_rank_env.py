"""Which rank a process is, under each launcher and under their mixtures."""

import itertools
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlhpc.cluster import rank_env
from mlhpc.cluster.rank_env import Ancestor
from mlhpc.errors import InputError
from tests.support import cluster

STEP = "SLURM_JOB_ID=5 SLURM_STEP_ID={id} SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={size}"
PMI = "PMI_RANK={rank} PMI_SIZE={size}"
PMIX = "PMIX_RANK={rank} PMIX_NAMESPACE=job{id}"
BARE = "RANK={rank} WORLD_SIZE={size} MASTER_ADDR=n1 MASTER_PORT=29500"
OPEN_MPI = f"OMPI_COMM_WORLD_RANK={{rank}} OMPI_COMM_WORLD_SIZE={{size}} {PMIX}"
# By kind: the launcher's name, the process that is a rank's parent, and the variables that it documents.
LAUNCHERS = {
    "srun": ("srun", "slurmstepd", STEP),
    "srun-pmi2": ("srun", "slurmstepd", f"{STEP} {PMI}"),
    "srun-pmix": ("srun", "slurmstepd", f"{STEP} PMIX_RANK={{rank}} PMIX_NAMESPACE=slurm.pmix.5.{{id}}"),
    "srun-cray": ("srun", "slurmstepd", f"{STEP} PALS_RANKID={{rank}} PALS_APID={{id}}"),
    "srun-enroot": ("srun", "slurmstepd", f"{STEP} {BARE}"),
    "torchrun": ("torchrun", "python", f"{BARE} TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT={{id}}"),
    "open-mpi": ("Open MPI", "orted", OPEN_MPI),
    "mpich": ("MPICH", "hydra_pmi_proxy", f"{PMI} MPI_LOCALRANKID=0"),
    "mvapich": ("MVAPICH", "mpispawn", "MV2_COMM_WORLD_RANK={rank} MV2_COMM_WORLD_SIZE={size} MPIRUN_ID={id}"),
    "horovod": ("horovodrun", "sh", "HOROVOD_RANK={rank} HOROVOD_SIZE={size} HOROVOD_GLOO_RENDEZVOUS_PORT=4{id}"),
    "pals": ("PALS", "palsd", f"{PMI} PALS_RANKID={{rank}} PALS_APID={{id}}"),
    "pals-pmix": ("PALS", "palsd", f"{PMI} {PMIX} PALS_RANKID={{rank}} PALS_APID={{id}}"),
    "flux": ("Flux", "flux-shell", f"{PMI} FLUX_TASK_RANK={{rank}} FLUX_JOB_SIZE={{size}} FLUX_JOB_ID=f{{id}}"),
    "jsrun": ("jsrun", "jsmd", f"{OPEN_MPI} JSM_NAMESPACE_RANK={{rank}} JSM_NAMESPACE_SIZE={{size}}"),
    "aprun": ("aprun", "apinit", f"{PMI} ALPS_APP_PE={{rank}} ALPS_APP_ID={{id}}"),
    "pmi": ("PMI", "launcher", f"{PMI} PMI_JOBID={{id}}"),
    "pmi-and-pmix": ("PMI", "launcher", f"{PMI} PMI_JOBID={{id}} {PMIX}"),
}


def variables(kind, rank=0, size=1, id=0):
    text = LAUNCHERS[kind][2] if kind in LAUNCHERS else kind
    return dict(pair.split("=") for pair in text.format(rank=rank, size=size, id=id).split())


def found(environment, ancestors=()):
    place = rank_env.discover(environment, ancestors)
    return place.launcher, place.rank, place.size


def assert_one_world(places, name, size):
    assert [(place.launcher, place.rank, place.size) for place in places] == [(name, r, size) for r in range(size)]
    assert len({(place.launch_id, place.address) for place in places}) == 1


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_each_launchers_ranks_form_one_world(kind):
    for size in (1, 3):
        places = [rank_env.discover(variables(kind, rank, size), ()) for rank in range(size)]
        assert_one_world(places, LAUNCHERS[kind][0], size)
    if kind != "mpich":  # which names a launch on its proxy's command line
        assert rank_env.discover(variables(kind, 0, 3, id=1), ()).launch_id != places[0].launch_id


def test_the_inner_of_any_two_launchers_names_the_ranks():
    pairs = itertools.product(LAUNCHERS, LAUNCHERS, [(0, 1), (0, 3), (1, 2), (4, 6)], [1, 3])
    for outer, inner, (outer_rank, outer_size), size in pairs:
        (name, daemon, _), around = LAUNCHERS[inner], variables(outer, outer_rank, outer_size)
        if name == "PMI" and "PMI_RANK" in around:
            continue  # it overwrites the outer launcher's own variables, and may go by that name
        readable = {} if daemon in ("slurmstepd", "palsd", "jsmd", "apinit") else around  # these belong to root
        ancestors = [Ancestor(daemon, readable)]
        places = [rank_env.discover(around | variables(inner, rank, size, 1), ancestors) for rank in range(size)]
        assert_one_world(places, name, size)


@pytest.mark.parametrize("inner", LAUNCHERS)
@pytest.mark.parametrize("outer", ["srun", "srun-enroot", "torchrun", "open-mpi", "flux", BARE])
def test_a_world_of_one_never_beats_a_larger_one_where_ancestors_are_hidden(outer, inner):
    for rank in range(3):
        assert found(variables(outer) | variables(inner, rank, 3, 1))[1:] == (rank, 3)


@pytest.mark.parametrize("inner", ["torchrun", "open-mpi", "mpich", "flux", "pmi"])
def test_other_launchers_beat_the_srun_that_started_their_daemons(inner):
    assert found(variables("srun", 1, 2) | variables(inner, 5, 8))[1:] == (5, 8)


@pytest.mark.parametrize("kind", ["srun", "srun-pmi2", "pals", "flux", "pmi", "aprun", "mpich", "open-mpi"])
def test_a_bare_rank_beats_a_launcher_only_if_it_is_known_to_have_come_later(kind):
    launched, bare = variables(kind, 1, 2), variables(BARE, 5, 8)
    assert found(launched | bare, [Ancestor("bash", launched)]) == ("torchrun", 5, 8)
    assert found(launched | bare, [Ancestor("launcher", bare)])[1:] == (1, 2)
    with pytest.raises(InputError, match=r"disagree.*RANK=5 and WORLD_SIZE=8"):
        found(launched | bare)


def test_a_hooks_port_is_not_used_and_its_one_thread_is_not_taken_for_the_users():
    hooked = variables("srun-enroot", 1, 2) | {"OMP_NUM_THREADS": "1"}
    assert rank_env.discover(hooked, [Ancestor("agent", variables("srun", 1, 2))]).address is None
    assert rank_env.requested_threads(hooked) is None
    assert rank_env.requested_threads(hooked | {"OMP_NUM_THREADS": "6"}) == 6
    assert rank_env.requested_threads(variables("srun", 1, 2) | {"OMP_NUM_THREADS": "1"}) == 1
    assert rank_env.discover(variables(BARE, 1, 2), ()).address == ("n1", 29500)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("PMIX_RANK=0", "PMIX_RANK=0 .* set PMI_SIZE"),
        ("PALS_RANKID=0 PMIX_RANK=0", "nothing says of how many"),
        ("ALPS_APP_PE=1", "aprun"),
        ("PMI_ID=0 PMI_PORT=n1:4000", "PMI_ID"),
        ("RANK=0", "set WORLD_SIZE"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "SLURM_STEP_ID is not set"),
        (f"{PMIX} {STEP}", "PMIX_RANK=0"),
        (f"{PMIX} {BARE}", "PMIX_RANK=0"),
        ("PMI_RANK=2 PMI_SIZE=2", "PMI_RANK is 2, but PMI_SIZE is 2"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=99999", "MASTER_PORT is 99999"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=many", "not a count"),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 RANK=0 WORLD_SIZE=4", "PMI_SIZE=2, but RANK=0 and WORLD_SIZE=4"),
    ],
)
def test_a_rank_in_doubt_is_refused(text, said):
    with pytest.raises(InputError, match=said):
        rank_env.discover(variables(text), ())


def test_the_user_can_supply_the_size_that_a_launcher_omits():
    assert found(variables(f"{PMIX} PMI_SIZE=4", 3))[1:] == (3, 4)
    assert found(variables(f"{PMIX} PALS_RANKID=3 {BARE}", 3, 4))[1:] == (3, 4)


@pytest.mark.parametrize("kind", [kind for kind in LAUNCHERS if kind.startswith("srun")])
def test_a_command_in_one_of_slurms_shells_is_one_process(kind):
    shell = variables(kind, 0, 4) | {"SLURM_PTY_PORT": "40001"}
    assert found(shell) == found(variables(kind, 0, 4, id=4294967290)) == ("none", 0, 1)
    assert found({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}) == ("none", 0, 1)
    for rank in range(4):
        assert found(shell | variables("mpich", rank, 4)) == ("MPICH", rank, 4)
    if kind == "srun":
        assert found(shell | variables(BARE, 0, 4), [Ancestor("bash", shell)]) == ("torchrun", 0, 4)


@pytest.mark.skipif(bool(cluster.obstacle()) or not shutil.which("script"), reason="needs the test cluster and script")
def test_real_launchers_inside_a_real_interactive_shell(tmp_path):
    program = tmp_path / "place.py"
    program.write_text(
        "import json, sys; from mlhpc.cluster.rank_env import discover\n"
        "place = discover(); print(json.dumps([place.launcher, place.rank, place.size]), file=open(sys.argv[1], 'a'))"
    )
    mpiexec = Path(sys.executable).with_name("mpiexec")
    cases = {
        "": ("none", 1),
        "srun --overlap -n2": ("srun", 2),
        f"RANK=3 WORLD_SIZE=8 {mpiexec} -launcher fork -n 2": ("MPICH", 2),
        "RANK=3 WORLD_SIZE=8 PMI_RANK=0 PMI_SIZE=5 srun --overlap -n2": ("srun", 2),
    }
    place = f"{sys.executable} {program} {tmp_path}"
    typed = "; ".join(f"{start} {place}/{number} </dev/null" for number, start in enumerate(cases))
    shell = f'[ "$SLURM_PROCID" = 0 ] && exec bash --norc -ic {shlex.quote(f"{typed}; exit")}; exit 0'
    with cluster.running(1) as slurm:
        for command in (f"sh -c {shlex.quote(shell)}", f"{place}/direct"):
            slurm.run("script", "-qc", f"srun -n3 --mpi=pmi2 --pty {command}", "/dev/null", stdin=subprocess.DEVNULL)
    for name, (launcher, size) in [*enumerate(cases.values()), ("direct", ("srun", 3))]:
        places = sorted(map(json.loads, (tmp_path / str(name)).read_text().splitlines()))
        assert places == [[launcher, rank, size] for rank in range(size)], name

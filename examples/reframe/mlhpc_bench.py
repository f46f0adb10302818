"""An acceptance test for ReFrame: `mlhpc bench` under the partition's own launcher.

    reframe -c mlhpc_bench.py -S num_tasks=16 -S num_tasks_per_node=4 -S settings=data.dir=/data -r --performance-report

`mlhpc` must be on the job's PATH: give `modules` or `prerun_cmds`, or another `executable`.
"""

# ruff: noqa: RUF012 (ReFrame gives each test its own copy of these lists)

import json
import shlex
from pathlib import Path

import reframe as rfm
import reframe.utility.sanity as sn
import reframe.utility.typecheck as typ
from reframe.core.builtins import parameter, performance_function, run_before, sanity_function, variable


@rfm.simple_test
class MlhpcBench(rfm.RunOnlyRegressionTest):
    descr = "Training rate of an MLPerf HPC benchmark (unverified)"
    benchmark = parameter(["cosmoflow", "deepcam", "oc20"])
    settings = variable(typ.List[str], value=[])  # further KEY=VALUE words
    valid_systems = ["*"]
    valid_prog_environs = ["*"]
    executable = "mlhpc"
    num_tasks = 1
    time_limit = "20m"
    keep_files = ["bench/bench.json"]
    tags = {"acceptance", "ml"}

    # Samples/s per device by benchmark, from a run on a sound machine: -S accepted_rates=cosmoflow:100,oc20:150
    accepted_rates = variable(typ.Dict[str, float], value={})

    @run_before("run")
    def set_command(self):
        self.executable_opts = ["bench", self.benchmark, "out=bench", *map(shlex.quote, self.settings)]

    @run_before("performance")
    def set_reference(self):
        if rate := self.accepted_rates.get(self.benchmark):
            self.reference = {"*": {"rate_per_device": (rate, -0.05, None, "samples/s")}}

    def size(self):
        (size,) = json.loads(Path(self.stagedir, "bench", "bench.json").read_text())["sizes"]
        return size

    @sanity_function
    def ran_on_all_ranks_with_no_slow_node(self):
        sn.assert_found(r"^Written to .*bench\.json$", self.stdout, msg="mlhpc bench gave no result").evaluate()
        size = self.size()
        slow_hosts = [node["host"] for node in size["slow_nodes"]]
        return sn.all(
            [
                sn.assert_eq(size["ranks"], self.job.num_tasks, msg="it ran on {0} ranks, and not on {1}"),
                sn.assert_eq(slow_hosts, [], msg="these nodes compute slower than the rest: {0}"),
            ]
        )

    @performance_function("samples/s")
    def rate(self):
        return self.size()["samples_per_second"]

    @performance_function("samples/s")
    def rate_per_device(self):
        return self.size()["samples_per_second_per_device"]

    @performance_function("s")
    def step_time(self):
        return self.size()["step_seconds"]

    @performance_function("%")
    def data_wait(self):
        return 100 * self.size()["data_wait_share"]

    @performance_function("%")
    def rank_wait(self):
        return 100 * self.size()["rank_wait_share"]

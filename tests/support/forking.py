"""A stand-in for `python -m MODULE` that has imported torch already, which otherwise costs more than a tiny run.

The program that a test or a launcher starts is a small client. It hands its arguments, environment, folder and open
files to a server, which forks the real process, and it ends as that one does. The server holds only libraries, so mlhpc
itself is imported afresh each time. Whatever cannot be forked faithfully gets a new interpreter.

A forked process descends from the server, so a test of what a launch leaves running must not fork its ranks.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import signal
import socket
import sys
import threading

_LIBRARIES = ["torch", "torch._dynamo", "torch.distributed.run", "ase.io", "h5py", "hydra", "lmdb", "psutil"]
_LIBRARIES += ["mlperf_logging.mllog", "torch.profiler", "scipy.ndimage", "scipy.optimize", "scipy.special"]
COMPUTING = (
    "train",
    "evaluate",
    "predict",
    "data",
    "assess",
    "bench",
    "feed",
)  # the other commands have to do without torch
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "OMP_", "MKL_", "MALLOC_", "DNNL_", "ONEDNN_", "TMPDIR")
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
ENVIRONMENT = {}  # the server's, which conftest.py fills in before any test has changed it
_starting, _folders = threading.Lock(), []


def python():
    """The words that stand for the interpreter. With a GPU, whose driver does not survive a fork, the real one."""
    if os.environ.get("MLHPC_TEST_NO_FORK") or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
        return [sys.executable]
    with _starting:
        if not _folders:
            _folders.append(_start_server())
    return [sys.executable, "-I", "-S", __file__, _folders[0], sys.executable]


def real_process(client):
    """The psutil process behind a process started with those words, to stop, to kill or to ask for its children."""
    import psutil

    with contextlib.suppress(OSError, IndexError, ValueError), open(f"{_folders[0]}/{client.pid}") as note:
        return psutil.Process(int(note.read()))
    return psutil.Process(client.pid)


def _start_server():
    import shutil
    import subprocess
    import tempfile

    folder = tempfile.mkdtemp(prefix="mlhpc-")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(128)
        words = [sys.executable, __file__, "serve", folder, str(listener.fileno())]
        # Large pages, where the kernel grants them: faulting in small ones is half the cost of a short DeepCAM run.
        env = {**ENVIRONMENT, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        server = subprocess.Popen(
            words, stdin=subprocess.PIPE, env=env, pass_fds=[listener.fileno()], start_new_session=True
        )
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(server.communicate, timeout=60)  # it ends when its input does
    return folder


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


def _serve(folder, listener):
    import inspect
    import select

    usual = _read_at_start(os.environ)
    del sys.path[0]
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # as mlhpc's main does
    for name in _LIBRARIES:
        importlib.import_module(name)
    inspect.getmodule(inspect.currentframe())  # indexes every module's file, as the first MLLOG record would
    gc.freeze()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                try:
                    listener.close()
                    _attend(connection, folder, usual)
                finally:
                    os._exit(0)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _attend(connection, folder, usual):
    """Tell the client its process, or 0 for none, and then the exit status. If the client is killed, so is that."""
    _, files, _, _ = socket.recv_fds(connection, 1, 64)
    with connection.makefile("rb") as stream:
        request = marshal.load(stream)
    if _read_at_start(request["environment"]) != usual:
        connection.sendall(b"0\n")
        return
    if not (pid := os.fork()):
        connection.close()
        _become(request, files)
    for file in files:
        os.close(file)
    with open(f"{folder}/{request['client']}", "w") as note:
        note.write(str(pid))

    def follow():
        with contextlib.suppress(OSError):
            connection.sendall(b"%d\n" % pid)
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=follow, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.unlink(note.name)
    connection.sendall(b"%d\n" % status)


def _become(request, files):
    import runpy
    import traceback

    status = 1
    try:
        aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["files"]) + 1) for file in files]
        for file in files:
            os.close(file)
        for file, number in zip(aside, request["files"], strict=True):
            os.dup2(file, number)
            os.close(file)
        sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
        sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
        os.environ.clear()
        os.environ.update(request["environment"])
        os.chdir(request["folder"])
        os.sched_setaffinity(0, request["cores"])
        sys.path.insert(0, request["folder"])
        sys.modules["numpy"].random.seed()
        _, module, *sys.argv[1:] = request["words"]
        sys.modules.pop(module, None)
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:  # the interpreter's own exit, but for taking torch apart
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
            if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
                if not mpi.Is_finalized():
                    mpi.Finalize()
                sys.modules["ctypes"].CDLL(None).exit(status)  # MPICH 5 leaves its launcher in a C exit handler
        finally:
            os._exit(status if isinstance(status, int) else 1)


def _stand_in(folder, interpreter, words):
    computes = any(word in COMPUTING for word in words[2:3]) or words[1:2] == ["mlhpc.diagnose.bench.rank"]
    if words[0] == "-m" and (computes or not words[1].startswith("mlhpc")):
        files = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
        request = {"words": words, "environment": dict(os.environ), "folder": os.getcwd(), "files": files}
        request |= {"cores": os.sched_getaffinity(0), "client": os.getpid()}
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
            connection.connect(f"{folder}/socket")
            socket.send_fds(connection, [b"."], files)
            connection.sendall(marshal.dumps(request))
            if pid := int(answers.readline()):
                for number in _PASSED_ON:
                    signal.signal(number, lambda number, _: os.kill(pid, number))
                if (status := int(answers.readline())) < 0:
                    with contextlib.suppress(OSError):  # SIGKILL has no handler
                        signal.signal(-status, signal.SIG_DFL)
                    os.kill(os.getpid(), -status)
                os._exit(status)
    os.execv(interpreter, [interpreter, *words])


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve(sys.argv[2], socket.socket(fileno=int(sys.argv[3])))
    else:
        _stand_in(sys.argv[1], sys.argv[2], sys.argv[3:])

"""`cudapool run`."""

import ctypes
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
import threading

import pytest
from support import COMMAND, MIB, block, finish, run, start_process

import cudapool

pytestmark = pytest.mark.usefixtures("installed")


def test_run_leaves_other_programs_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'their sitecustomize'")
    code = """
import importlib.util, sys
assert importlib.util.find_spec("torch") and not {"torch", "cudapool"} & set(sys.modules)
import cudapool.torch
assert "torch" not in sys.modules
print(sys.modules["sitecustomize"].MARK)
print(cudapool.__file__, sys.argv[1:])
sys.exit(7)
"""
    result = run(
        COMMAND, "run", "-q", "--", sys.executable, "-c", code, "--help", "a b", check=False, PYTHONPATH=tmp_path
    )
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == f"their sitecustomize\n{cudapool.__file__} ['--help', 'a b']\n"


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        (["no-such-program"], {}, "cannot start no-such-program"),
        ([sys.executable, "-I", "train.py"], {}, "with `-I` Python would not load cudapool"),
        (["--record", "/no/such/folder/run.pickle", "true"], {}, "cannot record to /no/such/folder/run.pickle"),
        (["--record", "/tmp", "true"], {}, "it is a folder"),
        (["true"], {"CUDAPOOL_ALLOC_CONF": "max_wast:0.1"}, "max_waste"),
    ],
)
def test_run_refuses_what_cannot_work(command, variables, message):
    result = run(COMMAND, "run", *command, check=False, **variables)
    assert result.returncode == 2 and message in result.stderr and "warning" not in result.stderr


def test_run_reaches_the_workers_of_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import os, sys, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1.0]).cuda()
dist.all_reduce(total)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
model(torch.empty(8, 64, device="cuda")).sum().backward()
import cudapool.torch
cudapool.torch.install()
sys.stdout.write(f"{torch.cuda.get_allocator_backend()} {total.item()} {cudapool.metrics()['live_blocks'] > 2}\\n")
dist.destroy_process_group()
""")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    record = ["--record", tmp_path / "run.pickle"]
    result = run(COMMAND, "run", *record, "--", *launcher, *meeting, script, GLOO_SOCKET_IFNAME="lo")
    assert result.stdout.count("cudapool 3.0 True\n") == 2
    assert sorted(file.name for file in tmp_path.glob("*.pickle")) == ["run.rank0.pickle", "run.rank1.pickle"]
    assert re.findall(r"cudapool: rank (.), device (.): peak live", result.stderr) == [("0", "0"), ("1", "1")]


def test_a_failed_job_is_summed_up_and_recorded_with_its_stacks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
import os, torch
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:512"
def load_weights(): return torch.empty(2**30, dtype=torch.uint8, device="cuda")
load_weights()
torch.cuda.empty_cache()
torch.cuda.reset_peak_memory_stats()
torch.cuda.memory._record_memory_history(max_entries=1)
torch.cuda.memory._record_memory_history(None)
def make_batch(mib): return torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda")
kept = make_batch(100)
make_batch(2000)
"""
    result = run(COMMAND, "run", "--record", "my run.pickle", "--", sys.executable, "-c", code, check=False)
    lines = [line for line in result.stderr.splitlines() if line.lstrip().startswith("cudapool")]
    *_, figures, failures, _, explain, compare = lines
    assert failures == "cudapool: device 0: 1 of its requests ran out of memory"
    pattern = r"cudapool: device 0: peak live 1.00 GiB, peak held 1.0\d GiB, waste \d.\d%, time in the driver 0.\d+ s"
    assert result.returncode == 1 and re.fullmatch(pattern, figures), result.stderr
    assert shlex.split(explain) == ["cudapool", "explain", "my run.oom.pickle"]
    assert "make_batch" in run(COMMAND, *shlex.split(explain)[1:], check=False).stdout
    assert run(COMMAND, *shlex.split(compare)[1:], check=False).returncode in (0, 1)
    for name in ("my run.pickle", "my run.oom.pickle"):
        [trace] = pickle.loads((tmp_path / name).read_bytes())["device_traces"]
        callers = [entry["frames"][0]["name"] for entry in trace if entry["action"] in ("alloc", "oom")]
        assert callers == ["load_weights", "make_batch", "make_batch"]


def test_record_true_has_stacks_even_in_a_child_that_runs_no_exit_handler(tmp_path):
    path = tmp_path / "run.pickle"
    finish(start_process(block, MIB, CUDAPOOL_ALLOC_CONF="record:True", CUDAPOOL_SNAPSHOT_PATH=str(path)))
    [trace] = pickle.loads(path.read_bytes())["device_traces"]
    assert [entry["frames"][0]["name"] for entry in trace if entry["action"] == "alloc"] == ["block"]


def test_a_job_that_never_used_cudapool_draws_a_warning():
    assert "warning: no process of this job used cudapool" in run(COMMAND, "run", "--", sys.executable, "-c", "").stderr


def test_signals_reach_the_job_and_one_that_is_killed_still_has_its_figures():
    code = """
import signal, time
from cudapool import _library
signal.signal(signal.SIGUSR1, lambda *_: print("checkpoint", flush=True))
_library.load().cudapool_malloc(2**26, 0, None)
time.sleep(2)
print("ready", flush=True)
time.sleep(60)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([COMMAND, "run", "--", sys.executable, "-c", code], **pipes) as job:
        for line, number in (("ready\n", signal.SIGUSR1), ("checkpoint\n", signal.SIGTERM)):
            assert job.stdout.readline() == line
            job.send_signal(number)
        assert job.wait(30) == -signal.SIGTERM
        assert re.match(r"cudapool: device 0: peak live 64.00 MiB.*before the process was ended", job.stderr.read())


# A job with no framework, which starts at once.
ALLOCATE = "from cudapool import _library; _library.load().cudapool_malloc(2**26, 0, None)"
FIGURES = "device 0: peak live 64.00 MiB"


def test_the_job_is_the_process_that_was_started_and_gets_a_groups_signal_once():
    code = f"""
import os, signal
{ALLOCATE}
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
print(os.getpid(), flush=True)
input()
print(len(list(iter(lambda: signal.sigtimedwait([signal.SIGRTMIN], 0.2), None))))
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [COMMAND, "run", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        assert int(job.stdout.readline()) == job.pid
        # These are queued, so they can be counted. A thread of ours that took one would end the job.
        os.killpg(job.pid, signal.SIGRTMIN)
        count, summary = job.communicate("\n")
    assert (job.returncode, count) == (0, "1\n") and FIGURES in summary


@pytest.mark.parametrize("adopts_orphans", [False, True])
def test_the_job_has_no_child_of_ours_and_its_summary_is_out_before_it_ends(adopts_orphans, tmp_path):
    def become_subreaper():
        assert ctypes.CDLL(None).prctl(36, int(adopts_orphans), 0, 0, 0) == 0

    command = [COMMAND, "run", "--", sys.executable, "-c", f"{ALLOCATE}; import os; os.wait()"]
    with (log := tmp_path / "log").open("w") as errors:
        subprocess.run(command, stderr=errors, preexec_fn=become_subreaper, timeout=60, check=False)
    assert re.search(f"ChildProcessError.*\ncudapool: {FIGURES}", log.read_text())


def test_each_program_of_a_script_is_summed_up_and_recorded_as_it_ends(tmp_path):
    program = shlex.join([sys.executable, "-c", ALLOCATE])
    script = f"{program}; echo between >&2; {program}"
    printed = run(COMMAND, "run", "--record", tmp_path / "run.pickle", "--", "sh", "-c", script).stderr
    assert [part.count(FIGURES) for part in printed.split("between")] == [1, 1]
    assert len(list(tmp_path.glob("run*.pickle"))) == 2


def test_a_recording_goes_through_a_link_or_a_pipe_and_spares_a_read_only_file(tmp_path):
    link, fifo, kept = (tmp_path / name for name in ("link", "fifo", "kept"))
    link.symlink_to("real")
    os.mkfifo(fifo)
    kept.write_text("kept")
    kept.chmod(0o444)
    refused = run(COMMAND, "run", "--record", kept, "true", check=False)
    assert (refused.returncode, kept.read_text()) == (2, "kept") and "it is read-only" in refused.stderr

    piped = []
    (reader := threading.Thread(target=lambda: piped.append(fifo.read_bytes()), daemon=True)).start()
    run(COMMAND, "run", "--record", fifo, "--", sys.executable, "-c", ALLOCATE, RANK=1)
    reader.join(60)
    finish(start_process(block, MIB, CUDAPOOL_ALLOC_CONF="record:True", CUDAPOOL_SNAPSHOT_PATH=str(link)))
    assert link.is_symlink() and fifo.is_fifo() and len(list(tmp_path.iterdir())) == 4
    assert all(pickle.loads(data)["segments"] for data in (piped[0], link.read_bytes()))

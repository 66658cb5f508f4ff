"""What recovery costs a script that never fails, and how soon one that is killed is back, beside torchrun.

    python -m benchmarks.scripts [--steps 200] [--trials 3] [--only own_loop]

Each script trains a GPT of 0.8M parameters on two ranks, with one thread each. For the cost, both launchers' runs take
turns step by step, and the launcher that waits is stopped. For the recovery, rank 0 is killed after step 150, which is
half way between two of the rival's checkpoints. The time runs from there until the script has done step 151.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from kubetrain.api.rendezvous import ON_LOOPBACK, listen

SCRIPTS = {"own_loop": None, "with_transformers": "transformers", "with_lightning": "lightning"}
COST_TARGET, RECOVERY_TARGET, KILLED_AFTER = 1.02, 0.2, 150


class Run:
    def __init__(self, stack, name, *, is_ours, takes_turns):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        script = str(Path(__file__).with_name("in_scripts") / f"{name}.py")
        env = os.environ | ON_LOOPBACK | {"OMP_NUM_THREADS": "1", "KUBETRAIN_OUTPUT": str(self.folder)}
        for rank in range(2 * takes_turns):
            os.mkfifo(self.folder / f"turn-{rank}")
        if is_ours:
            spec = {"script": script, "framework": SCRIPTS[name], "devices": 2, "accelerator": "cpu"}
            job = {"apiVersion": "kubetrain.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "ours"}}
            (self.folder / "job.yaml").write_text(yaml.safe_dump(job | {"spec": spec | {"output": str(self.folder)}}))
            words = ["kubetrain", "run", "job.yaml"]
        else:
            with listen("127.0.0.1") as probe:
                meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"]
            words = ["torch.distributed.run", *meeting, "--local-addr=127.0.0.1", "--nproc-per-node=2"]
            words += ["--max-restarts=3", script]
            # Without a store of its own for each try, a restarted rank can find the addresses of the last one.
            env |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} | ({} if takes_turns else {"SAVES": "1"})
        printed, self.started_at = stack.enter_context((self.folder / "printed").open("w")), time.monotonic()
        self.process = subprocess.Popen(
            [sys.executable, "-m", *words],
            cwd=self.folder,
            env=env,
            stdout=printed,
            stderr=printed,
            start_new_session=True,
        )
        stack.callback(self.end)

    def steps(self):
        lines = (self.folder / "steps").read_text().split("\n")[:-1] if (self.folder / "steps").exists() else []
        return [(int(step), int(pid), float(at)) for step, pid, at in map(str.split, lines)]

    def reach(self, step, other_than=None):
        while not (found := [each for each in self.steps() if each[0] >= step and each[1] != other_than]):
            assert self.process.poll() is None, (self.folder / "printed").read_text()
            time.sleep(0.02)
        return found[0]

    def take_turn(self):
        """Returns the seconds of one step. Opening a pipe waits until its rank has come to the end of the step."""
        os.killpg(self.process.pid, signal.SIGCONT)
        begun = time.monotonic()
        for pipe in self.waiting:
            pipe.close()
        time.sleep(0.02)  # So that the ranks have left the pipes. A step takes much longer.
        self.wait_for_ranks()
        return time.monotonic() - begun

    def wait_for_ranks(self):
        self.waiting = [(self.folder / f"turn-{rank}").open("wb") for rank in range(2)]
        os.killpg(self.process.pid, signal.SIGSTOP)

    def end(self):
        os.killpg(self.process.pid, signal.SIGCONT)
        for rank in range(2):
            (self.folder / f"turn-{rank}").unlink(missing_ok=True)
        for pipe in getattr(self, "waiting", ()):
            pipe.close()
        self.process.terminate()
        self.process.wait()


def cost(name, steps):
    """The rival's seconds for a step, the ratio of ours to it, and the seconds to the first step of each."""
    with contextlib.ExitStack() as stack:
        runs, starts = [], []
        for is_ours in (True, False):
            runs.append(run := Run(stack, name, is_ours=is_ours, takes_turns=True))
            starts.append(run.reach(1)[2] - run.started_at)
            run.wait_for_ranks()
        ours, rival = zip(*[[run.take_turn() for run in runs] for _ in range(steps + 5)][5:], strict=True)
    return statistics.median(rival), sum(ours) / sum(rival), starts


def recovery(name, *, is_ours):
    with contextlib.ExitStack() as stack:
        run = Run(stack, name, is_ours=is_ours, takes_turns=False)
        _, pid, _ = run.reach(KILLED_AFTER)
        os.kill(pid, signal.SIGKILL)
        killed_at = time.monotonic()
        return run.reach(KILLED_AFTER + 1, other_than=pid)[2] - killed_at


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--only", choices=SCRIPTS)
    options, is_met = parser.parse_args(), True
    print(
        f"| Script | A step | Ours, of that ({COST_TARGET}) | First step: ours, torchrun | Back: ours, torchrun |",
        end="",
    )
    print(f" Ratio ({RECOVERY_TARGET}) |\n|---|---|---|---|---|---|")
    for name in [options.only] if options.only else SCRIPTS:
        step, ratio, starts = cost(name, options.steps)
        trials = [[recovery(name, is_ours=each) for each in (True, False)] for _ in range(options.trials)]
        ours, rival = map(statistics.median, zip(*trials, strict=True))
        print(f"| `{name}` | {1e3 * step:.0f} ms | {ratio:.3f} | {starts[0]:.1f} s, {starts[1]:.1f} s", end="")
        print(f" | {ours:.2f} s, {rival:.1f} s | {ours / rival:.2f} |", flush=True)
        is_met &= ratio <= COST_TARGET and ours / rival <= RECOVERY_TARGET
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()

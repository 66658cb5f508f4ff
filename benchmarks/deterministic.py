"""What `deterministic` and `Audit` cost the small GPT on two ranks, and whether audits of a healthy run raise alarms.

    python -m benchmarks.deterministic [--iterations 300] [--audits 1000]

The runs take turns, iteration by iteration, with one thread a rank. `deterministic` is measured with one micro-batch a
rank and with two, since under `ddp` it communicates after each.
"""

import argparse
import statistics
import sys
from functools import partial

import torch

import kubetrain as kt
from benchmarks.speed.turns import take_turns
from kubetrain.conformance.ranks import on_ranks
from kubetrain.examples.gpt import GPT

RANKS, BATCH_SIZE = 2, 32
TARGETS = {"ddp": 1.15, "fsdp": 1.05}
AUDIT_TARGET = 1.03


class Unevaluated(GPT):
    def val_data(self):
        return None


def loop(strategy, iterations, settings, turn):
    torch.set_num_threads(1)
    extensions = [lambda _: turn(), *settings.pop("extensions", ())]
    shared = {"batch_size": BATCH_SIZE, "gradient_clip": {"value": 1.0}, "params": {"dropout": 0.1}}
    kt.Trainer(Unevaluated, strategy=strategy, iterations=iterations, extensions=extensions, **shared, **settings).fit()
    return {}


def beside_plain(strategy, iterations, shared, own, block):
    loops = {
        "with": partial(loop, strategy, iterations, shared | own),
        "without": partial(loop, strategy, iterations, shared),
    }
    return take_turns(loops, 1, block=block, ranks=RANKS).values()


def clean_audits(strategy, count):
    """Each audit moves the last iteration that is known to be good. The first iteration has none."""
    seen, params = set(), {"layers": 1, "width": 32, "context": 16, "dropout": 0.1}
    audit = {"type": "Audit", "trigger": "1 iteration"}
    extensions = [audit, lambda trainer: seen.add(trainer.progress.audited_at)]
    kt.Trainer(Unevaluated, params=params, strategy=strategy, iterations=count + 1, extensions=extensions).fit()
    return len(seen - {None, 0})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--audits", type=int, default=1000)
    options, is_met = parser.parse_args(), True
    GPT().prepare()
    print("| | Strategy | Without | Ratio | Target |\n|---|---|---|---|---|")
    for strategy, target in TARGETS.items():
        for passes in (1, 2):
            shared = {"micro_batch_size": BATCH_SIZE // RANKS // passes}
            ours, plain = beside_plain(strategy, options.iterations, shared, {"deterministic": True}, 2)
            ratio, usual = ours.ratio_to(plain), 1e3 * statistics.median(plain.seconds)
            print(f"| `deterministic`, {passes} a rank | `{strategy}` | {usual:.0f} ms | {ratio:.3f} | {target} |")
            is_met &= ratio <= target
        # Blocks as long as the time between two audits, so that each has one.
        ours, plain = beside_plain(strategy, options.iterations + 110, {}, {"extensions": [kt.Audit()]}, 100)
        ratio, usual = sum(ours.seconds) / sum(plain.seconds), 1e3 * statistics.median(plain.seconds)
        print(f"| `Audit` | `{strategy}` | {usual:.0f} ms | {ratio:.3f} | {AUDIT_TARGET} |", flush=True)
        is_met &= ratio <= AUDIT_TARGET
    for strategy in TARGETS:
        count = on_ranks(partial(clean_audits, strategy, options.audits), 3, timeout=1800)[0]
        print(f"{strategy}, three ranks: {count} of {options.audits} audits were clean")
        is_met &= count == options.audits
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()

"""Times the product beside its peers, and prints the ratios of docs/benchmarks.md.

    python scripts/bench.py [SECTION ...] [--folder RUN]

Each measurement runs in a process of its own, pinned to the cores that it is said to have.
Without --folder, sections that need learned tasks first run the demo's stream into runs/bench.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import Queue
from statistics import mean, median

import psutil

HERE = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))[:2]
SEEDS = range(11, 21)  # the learner was tuned on others
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def timed(arguments, cores=CORES[:1], environment=None):
    """Runs Python; returns its output, its seconds, and the peak MB of it and its children."""
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            command, stdout=out, stderr=err, env=os.environ | (environment or {})
        )
        with ThreadPoolExecutor(1) as waiter:
            ended = waiter.submit(lambda: (process.wait(), time.perf_counter()))
            while not ended.done():
                peak = max(peak, _resident(process.pid))
                time.sleep(0.25)
        status, end = ended.result()
        out.seek(0), err.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{err.read()}")
        return out.read(), end - start, peak / 1e6


def _resident(pid):
    try:
        process = psutil.Process(pid)
        return sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:
        return 0


def job(name, *arguments, cores=CORES[:1]):
    output = timed([HERE / "bench_jobs.py", name, json.dumps(arguments, default=str)], cores)[0]
    return json.loads(output.splitlines()[-1])


def command(*arguments, cores=CORES):
    return timed(["-m", "blast_agent", *arguments], cores)


@cache
def stock_cql_seconds():
    return job("cql_update", "stock")


def cql(folder):
    shipped, stock = job("cql_update", "as shipped"), stock_cql_seconds()
    print(f"stock d3rlpy: {shipped * 1e3:.0f} ms, or {stock * 1e3:.0f} with our allocator settings")
    for precision in ("bf16", "fp32"):
        ours = job("cql_update", precision)
        print(f"  {precision}: {ours * 1e3:.1f} ms, {shipped / ours:.2f}x or {stock / ours:.2f}x")


def retrain(folder):
    peer = 40_000 * stock_cql_seconds()
    print(f"40k stock updates, extrapolated from 100: {peer:.0f} s")
    for flags in (["--precision", "fp32"], ["--precision", "bf16"]):
        seconds, retention = [], []
        for seed in range(11, 16):
            with tempfile.TemporaryDirectory() as scratch:
                copy = shutil.copytree(folder(), Path(scratch) / "run")
                arguments = ["retrain", copy, "--force", "--seed", seed, "--json", *flags]
                output, elapsed, _ = command(*arguments, cores=CORES[:1])
            seconds.append(elapsed)
            retention.append(round(json.loads(output)["candidate"]["retention"], 3))
        print(
            f"  {' '.join(flags)}: {mean(seconds):.1f} s, {peer / mean(seconds):.0f}x; "
            f"retention {mean(retention):.3f} {retention}"
        )


def sac(folder):
    rates = {name: job("sac_rate", name) for name in ("stock", "sbx", "bf16", "fp32")}
    for name, rate in rates.items():
        ratios = f"{rate / rates['stock']:.2f}x stock, {rate / rates['sbx']:.2f}x SBX"
        print(f"{name}: {rate:.0f} steps/s, {ratios}")


def gpu(folder):
    if not job("has_cuda"):
        print("skipped: there is no CUDA device")
        return
    rates = {name: [job("sac_rate", name, "cuda") for _ in range(2)] for name in ("stock", "fp32")}
    ratio = mean(rates["fp32"]) / mean(rates["stock"])
    print(
        f"steps/s on CUDA: {rates}, {ratio:.1f}x; FastSAC on the CPU {job('sac_rate', 'auto'):.0f}"
    )
    for task, seconds in job("retraining_seconds", ["cpu", "cuda"]).items():
        print(f"retraining {task}: {seconds}")


def learning_runs(learner, world, seeds, seconds, *more):
    """Runs go side by side, a core each. `more` is passed to bench_learning.py's `run`."""
    free = Queue()
    for core in CORES:
        free.put(core)

    def one(seed):
        core = free.get()
        try:
            arguments = json.dumps([learner, world, seed, seconds, *more])
            output = timed([HERE / "bench_learning.py", arguments], [core], ONE_THREAD)[0]
        finally:
            free.put(core)
        print(f"    {learner}, {world}, seed {seed}: {output.splitlines()[-1]}")
        return json.loads(output.splitlines()[-1])

    with ThreadPoolExecutor(len(CORES)) as pool:
        return list(pool.map(one, seeds))


def median_seconds(learner, world, seeds, limit):
    """Infinite if most runs miss the target within `limit`, which spares the others."""
    majority = len(seeds) // 2 + 1
    runs = learning_runs(learner, world, seeds[:majority], limit)
    if any(run["seconds"] for run in runs):
        runs += learning_runs(learner, world, seeds[majority:], limit)
    return median(run["seconds"] or math.inf for run in runs)


def race(world, seeds, peers):
    """`peers` gives the multiple of our median at which each is stopped."""
    ours = median_seconds("FastCrossQ", world, seeds, 300)
    print(f"{world}: FastCrossQ {ours:.1f} s")
    for peer, multiple in peers.items():
        theirs = median_seconds(peer, world, seeds, multiple * ours)
        if theirs == math.inf:
            print(f"  {peer}: stopped at {multiple * ours:.0f} s, so over {multiple}x")
        else:
            print(f"  {peer}: {theirs:.1f} s, {theirs / ours:.1f}x")


def reach(folder):
    stopped_early = dict.fromkeys(("SBX SAC", "SBX CrossQ", "sb3-contrib CrossQ"), 3)
    peers = {"RLtools SAC": 5, "SBX CrossQ at our sizes": 5, **stopped_early, "stock SAC": 11}
    race("earth", SEEDS[:5], peers)


def worlds(folder):
    for world in ("moon", "walker", "cheetah"):
        race(world, SEEDS[:3], {"FastSAC": 3})


def traps(folder):
    for world in ("earth", "moon"):
        runs = learning_runs("FastCrossQ", world, SEEDS, 900, 100_000)
        reached = sum(run["seconds"] is not None for run in runs)
        print(f"{world}: {reached} of {len(runs)} seeds reach the target within 100,000 steps")


def late(folder):
    for world in ("earth", "moon"):
        for learner, seeds in (("FastCrossQ", SEEDS[2:5]), ("FastSAC", SEEDS[2:3])):
            runs = learning_runs(learner, world, seeds, 9000, 150_000, False)
            print(f"{world}, {learner}: {[run['last'] for run in runs]} after 150,000 steps")


def scoring(folder):
    rate = job("sac_rate", "bf16")
    for rows in (20_000, 200_000, 1_000_000):
        result = job("consolidation", folder(), rows)
        share = result["seconds"] / (rows / rate)
        print(
            f"{rows:,} rows: {result['seconds']:.1f} s, {result['MB']:.0f} MB, "
            f"{share:.2%} of the time to learn them"
        )


def evaluation(folder):
    for name, (peer, ours) in job("evaluation_rates", folder()).items():
        print(f"{name}: {ours:.0f} steps/s, evaluate_policy {peer:.0f}, {ours / peer:.2f}x")


def callback(folder):
    seconds = {False: [], True: []}
    for watched in (False, True, True, False):
        seconds[watched].append(round(job("learning_seconds", folder(), watched, cores=CORES), 2))
    cost = sum(seconds[True]) / sum(seconds[False]) - 1
    print(f"without {seconds[False]} s, with {seconds[True]} s: {cost:+.1%}")


def pieces(folder):
    seconds = {12_000: [], 500: []}
    for piece in (12_000, 500, 500, 12_000):
        seconds[piece].append([round(s, 1) for s in job("pieces_seconds", piece, cores=CORES)])
    cost = sum(map(sum, seconds[500])) / sum(map(sum, seconds[12_000])) - 1
    print(f"learning, then the policy: whole {seconds[12_000]} s, in pieces {seconds[500]} s")
    print(f"  {cost:+.1%}")


def detection(folder):
    extra = job("detection_seconds", cores=CORES)
    print(f"{extra * 1e3:.3f} ms a step, {extra * job('sac_rate', 'bf16'):.1%} of FastSAC's time")


def boundary(folder):
    saving = sorted(job("saving_seconds", 200_000, cores=CORES) for _ in range(3))
    print(f"saving 200,000 rows: {saving[1]:.2f} s, from {saving[0]:.2f} to {saving[2]:.2f}")
    for budget in (None, "5MB"):
        each = job("boundary_seconds", 55, budget, cores=CORES)
        early, late = median(each[2:7]), median(each[50:])
        print(f"budget {budget}: {early:.2f} s after 2 to 6 tasks, {late:.2f} s after 50 to 54")
    # The difference between two sizes leaves out what Python and torch take in any case.
    small, large, row_bytes = 5000, 20_000, 2 * 84 * 84 * 4
    extra = {
        rows: job("image_peak_bytes", rows, True, cores=CORES)
        - job("image_peak_bytes", rows, False, cores=CORES)
        for rows in (small, large)
    }
    each_row = (extra[large] - extra[small]) / (large - small)
    for rows, size in extra.items():
        buffer = rows * row_bytes
        print(f"{rows:,} images: {size / 1e6:.0f} MB more, {size / buffer:.2f}x the replay buffer")
    print(f"each further row: {each_row / 1e3:.0f} kB, {each_row / row_bytes:.2f}x its own")


def chain(folder):
    teachers = Path("runs/bench-chain")
    if not (teachers / "19.pkl").exists():
        teachers.mkdir(parents=True, exist_ok=True)
        job("learn_chain", teachers)
    each, continued, scratch_seconds, from_scratch = job("chain_seconds", teachers, SEEDS[0])
    print(f"seconds at each boundary: {each}; the 20th is {each[19] / each[1]:.1f}x the 2nd")
    print(f"retention {continued:.3f}; from scratch {from_scratch:.3f}, in {scratch_seconds} s")


def demo(folder):
    for seed in SEEDS[:5]:
        print(f"seed {seed}: {job('demo', seed, cores=CORES)}")


def startup(folder):
    for arguments in (["--help"], ["status", folder()]):
        print(f"{arguments[0]}: {median(command(*arguments)[1] for _ in range(9)):.2f} s")


def scale(folder):
    """Ant has 105 observations. Episodes are cut to 50 steps, so that rows set the cost."""
    for tasks, rows in ((2, 5_000), (20, 50_000)):
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch) / "run"
            print(f"{tasks} tasks of {rows:,} rows")
            for call, seconds in job("api_seconds", scratch, tasks, rows, cores=CORES).items():
                print(f"  Memory.{call}: {seconds:.2f} s")
            data = [Path(scratch) / "data.hdf5", "--agent", Path(scratch) / "agent.zip"]
            for name, *arguments in (
                ["retrain", "--force"],
                ["status"],
                ["eval"],
                ["tune", "--trials", 1],
                ["posterior"],
                ["report"],
                ["export"],
                ["add", *data, "--name", "last"],
                ["compact"],
            ):
                _, seconds, peak = command(name, run, *arguments)
                print(f"  {name}: {seconds:.1f} s, {peak:.0f} MB")


SECTIONS = {
    f.__name__: f
    for f in (
        cql,
        retrain,
        sac,
        gpu,
        scoring,
        evaluation,
        callback,
        pieces,
        detection,
        boundary,
        chain,
        demo,
        startup,
        scale,
        reach,
        worlds,
        traps,
        late,
    )
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--folder", type=Path, help="a finished run of envs/hopper-demo.toml")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    @cache
    def folder():
        if options.folder is None:
            command("run", HERE.parent / "envs/hopper-demo.toml", "--out", "runs/bench", "--resume")
        return options.folder or Path("runs/bench")

    for name, section in [(name, SECTIONS[name]) for name in options.sections or SECTIONS]:
        print(f"\n== {name}")
        section(folder)


if __name__ == "__main__":
    main()

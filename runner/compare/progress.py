"""What a comparison prints while it trains."""

import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from runner.compare.specification import ComparisonSpec
from runner.runs import summaries
from runner.runs.records import RunSummary
from runner.tuning.job import TuningJob

TYPICAL_RUNS_PER_KEY = 8  # of a search, including those that bracket its learning rate
TYPICAL_BRACKETING_RUNS = 4  # beyond those that the first trials repeat
STARTUP_SECONDS = 0.5  # of a run, beside its training


class Progress:
    def __init__(self, spec: ComparisonSpec, jobs: Sequence[TuningJob], job_count: int, output: Path) -> None:
        self.across, self.lock = spec.across_key, threading.Lock()
        max_runs = spec.max_trials + (TYPICAL_BRACKETING_RUNS if spec.cold_start else 0)
        tuned_jobs = list(filter(spec.is_tuned, jobs))
        self.trial_count = sum(min(TYPICAL_RUNS_PER_KEY * len(job.space), max_runs) for job in tuned_jobs)
        self.final_count = len(spec.seeds) * (len(jobs) + sum(job.value != tuned_jobs[0].value for job in tuned_jobs))
        self.sequential_count = self.trial_count / job_count + self.final_count / (1 if spec.timed else job_count)
        self.run_count, self.is_tuning, self.start_time = 0, True, time.monotonic()
        for label, job in {job.label: job for job in jobs}.items():
            print(f"{label}: tuning {', '.join(dimension.key for dimension in job.space) or 'nothing'}")
        order = ", one at a time so that they can be timed" if spec.timed else ""
        print(
            f"About {self.trial_count + self.final_count} runs: {self.trial_count} for tuning, {job_count} at a time,"
            f" until each search converges or has had {spec.max_trials} trials, then {self.final_count} on fresh"
            f" seeds{order}.\nThey go to {output}. Repeat the command to resume it.",
            flush=True,
        )

    def finish_tuning(self) -> None:
        self.trial_count, self.is_tuning = self.run_count, False

    def report_run(self, job: TuningJob, description: str, summary: RunSummary | None) -> None:
        """`summary` is None for a trial that raised a numerical exception."""
        label = f"{job.label}, {self.across}={job.value}" if self.across else job.label
        if summary is None:
            print(f"{label}, {description}: failed, and counts as diverged", flush=True)
            return
        loss, steps = summaries.get_final_loss(summary, job.metric), summaries.get_total_steps(summary)
        result = "diverged" if math.isinf(loss) or loss > job.divergence_threshold else summaries.format_metric(loss)
        with self.lock:
            self.run_count += 1
            if self.is_tuning:
                self.trial_count = max(self.trial_count, self.run_count)
            total = max(self.trial_count + self.final_count, self.run_count)
            print(f"[{self.run_count}/{total}] {label}, {steps} steps, {description}: {result}", flush=True)
            if self.run_count == 1:
                seconds = summary["time/train"] * steps / max(1, summary["step"]) + STARTUP_SECONDS
                minutes = max(seconds, time.monotonic() - self.start_time) * self.sequential_count / 60
                condition = f", if every {self.across} is as fast as {job.value}" if self.across else ""
                print(f"At that pace, all the runs take about {math.ceil(minutes)} min{condition}.", flush=True)

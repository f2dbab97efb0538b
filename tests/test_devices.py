"""Threads and devices."""

import os
import subprocess
import sys

import pytest
import torch

from tempbench import devices

THREAD_SETTINGS = ("OMP_", "GOMP_", "OPENBLAS_", "MKL_", "SLURM_")


def clean_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith(THREAD_SETTINGS)}


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP reports its spin count")
@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, 1000), pytest.param({"OMP_WAIT_POLICY": "ACTIVE"}, 30 * 10**9, marks=pytest.mark.slow)],
)
def test_openmp_spins_only_briefly_unless_the_user_says_otherwise(own, spins):
    environment = clean_environment() | own | {"OMP_DISPLAY_ENV": "VERBOSE"}
    command = [sys.executable, "-c", "import tempbench_cli.app, torch"]
    shown = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


@pytest.mark.parametrize(
    ("container", "environment", "expected"),
    [
        (3, {}, 3),
        (64, {}, 4),
        (64, {"SLURM_CPUS_PER_TASK": "2"}, 2),
        (1, {"SLURM_CPUS_PER_TASK": "2"}, 1),
        (1, {"OMP_NUM_THREADS": "4"}, 4),
    ],
)
def test_threads_stay_within_the_cpu_quota(monkeypatch, container, environment, expected):
    with devices.threads(4):
        monkeypatch.setattr("os.environ", clean_environment() | environment)
        monkeypatch.setattr("joblib.cpu_count", lambda: container)
        monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda _: None)
        devices._respect_cpu_quota.cache_clear()
        assert devices.cores() == torch.get_num_threads() == expected

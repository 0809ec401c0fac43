import contextlib
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import scorefilt_jax as sf
from tests.experiments import scale_out


def launch(*commands, **variables):
    """The result of each process. None may reach for a proxy or an accelerator."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu"} | variables
    with contextlib.ExitStack() as stack:
        children = []
        for arguments in commands:
            command = [sys.executable, scale_out.__file__, *map(str, arguments)]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        outputs = [child.communicate(timeout=300)[0] for child in children]
    assert [child.returncode for child in children] == [0] * len(children)
    return list(map(json.loads, outputs))


@pytest.fixture
def assert_as_on_one_device():
    expected = scale_out.experiment(replications=29)
    tolerance = 0 if jax.default_backend() == "cpu" else 1e-8
    return lambda values: np.testing.assert_allclose(values, expected, rtol=tolerance)


@pytest.mark.filterwarnings("ignore:only 4 of 5", "ignore:1 series failed")
def test_three_devices_give_the_numbers_of_one(assert_as_on_one_device):
    (found,) = launch([], JAX_NUM_CPU_DEVICES="3")
    assert found["devices"] == 3
    assert_as_on_one_device(found["experiment"])
    assert found["status"] == [0, 0, 0, sf.Status.BAD_DATA, 0]
    for name, expected in scale_out.batches().items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-7, atol=1e-9, err_msg=name)
    np.testing.assert_allclose(found["own"], [jax.vmap(scale_out.filters)(scale_out.SERIES)] * 3)


def test_two_processes_share_the_work_and_their_errors(assert_as_on_one_device, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    first, second = launch(*([f"127.0.0.1:{port}", process, tmp_path] for process in (0, 1)))
    for found in (first, second):
        assert_as_on_one_device(found["experiment"])
        assert found["whose"] == [0, 1, 0]
        assert "out of luck" in found["error"]
        assert "processes differ" in found["seeds"]
        assert "another name" in found["file"]
    assert [path.name for path in tmp_path.iterdir()] == ["saved-0"]
    if sys.platform == "linux":
        assert [address[-13:] for address in first["listening"]] == [f"0100007F:{port:04X}"]
        assert second["listening"] == []


def test_a_bad_address_is_refused_before_anything_starts():
    for coordinator in ("127.0.0.1", ":5000", "127.0.0.1:70000"):
        with pytest.raises(ValueError, match="ADDRESS:PORT"):
            sf.experiments.connect(coordinator, 2, 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        coordinator = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ValueError, match="no process 2"):
            sf.experiments.connect(coordinator, 2, 2)
        with pytest.raises(ValueError, match="cannot listen"):
            sf.experiments.connect(coordinator, 2, 0)

"""A wrapper that overrides nothing passes on every method of the interface."""

import inspect
from unittest import mock

import pytest

from vllm_neuron.device.interface import Device
from vllm_neuron.device.wrapper import DeviceWrapper, unwrapped

METHODS = [name for name, _ in inspect.getmembers(Device, inspect.isfunction) if name[0] != "_"]


@pytest.mark.parametrize("name", METHODS)
def test_each_method_is_forwarded(name):
    device = mock.Mock()
    arguments = list(inspect.signature(getattr(Device, name)).parameters)[1:]
    wrapper = DeviceWrapper(DeviceWrapper(device))
    getattr(wrapper, name)(*arguments)
    assert device.method_calls == [getattr(mock.call, name)(*arguments)]
    assert unwrapped(wrapper) is device

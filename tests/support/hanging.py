"""A worker whose device hangs once a file named "hang" is in the server's folder."""

import ctypes
import os

from vllm_neuron.compat import versions

if versions.IS_V0:
    from vllm_neuron.v0.worker import NeuronWorker
else:
    from vllm_neuron.v1.worker import NeuronWorker


class HangingWorker(NeuronWorker):
    def load_model(self):
        super().load_model()
        device, switch = self.model_runner.stepper.device.device, os.path.abspath("hang")
        submit = device.submit

        def hanging_submit(rows):
            while os.path.exists(switch):
                ctypes.PyDLL(None).pause()  # This keeps the interpreter's lock.
            return submit(rows)

        device.submit = hanging_submit

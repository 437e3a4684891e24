"""Run the real transformers-neuronx (TNX) on a CPU. For tests only.

TNX describes a model as a graph of HLO instructions and leaves three jobs to closed
packages. `install()` supplies a stand-in for each, and changes nothing in TNX:

* recording the graph (`torch_neuronx.pyhlo`): a list of JSON-able instructions;
* compiling it (`libneuronxla`): the "NEFF" is that list, serialized;
* running it (`torch.ops.neuron`): each instruction becomes its `jax.lax` twin and XLA's
  CPU back end runs the result. Tensor-parallel ranks are a `vmap` axis.

The closed interfaces are inferred from how TNX calls them. This says nothing about what
the Neuron compiler accepts, nor about device numerics, memory or speed. Out-of-range
indices follow XLA (reads clamp, writes are dropped), which hardware may not. The only
NKI kernel provided is cumsum. Needs `jax`; call `install()` before importing TNX.
"""

import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Read at import: look for no accelerator.

from tnx_on_cpu.install import install

__all__ = ["install"]

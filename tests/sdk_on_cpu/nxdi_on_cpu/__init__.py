"""Run AWS's open-source NxD Inference (NxDI) on a CPU, without the closed Neuron SDK.

Call :func:`install` before importing NxDI, then use NxDI as on hardware:
``Model(path, config)``, ``compile(dir)``, ``load(dir)``, ``model(...)``.

Only the compiler and the runtime are replaced. NxDI takes its *device* branches
(not ``on_cpu``): it shards weights, picks buckets, pads and samples by itself.
Where the device would run a compiled graph, the graph's PyTorch module runs
eagerly, one thread per tensor-parallel rank. No socket is opened.

This is a test double. It says nothing about compilability, device numerics,
memory or speed, and NKI kernels that ``kernels.py`` lacks raise when launched. Its
``model.pt`` is a pickle, and ``torch.distributed`` is swapped during each call,
so call models from one thread at a time.
"""

from nxdi_on_cpu.patches import install
from nxdi_on_cpu.runtime import Runtime

__all__ = ["Runtime", "install"]

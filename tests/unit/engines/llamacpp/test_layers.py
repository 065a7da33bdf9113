"""Reading a head's log. tests/engines does it with real ones."""

from roundhouse.engines.llamacpp.layers import parse_placement
from roundhouse.engines.placement import DeviceShare, LayerPlacement, LayerShare

# In the forms of llama.cpp's source, for what tests/engines cannot bring about: CUDA, experts, a draft model.
LOG = """\
roundhouse: worker w-g0-0 is at 10.0.0.5:50052
I fit:   - CUDA0 (Tesla M40 (24GB)): 61 layers,  20000 MiB used,   4000 MiB free
I fit:   - RPC0 (10.0.0.5:50052)   :  0 layers,      0 MiB used,  12000 MiB free
I fit:   - RPC0 (10.0.0.5:50052)   :  5 layers ( 1 overflowing),  10900 MiB used,   1100 MiB free
I fit:   - CUDA0 (Tesla M40 (24GB)): 56 layers (50 overflowing),  22900 MiB used,   1100 MiB free
I llama_prepare_model_devices: using device RPC0 (10.0.0.5:50052) (unknown id) - 12000 MiB free
I llama_prepare_model_devices: using device CUDA0 (Tesla M40 (24GB)) (0000:03:00.0) - 24000 MiB free
I load_tensors: offloaded 61/61 layers to GPU
I load_tensors:   CPU_Mapped model buffer size = 50000.25 MiB
I load_tensors:    CUDA_Host model buffer size =   400.50 MiB
I load_tensors:        CUDA0 model buffer size = 21000.00 MiB
I load_tensors: RPC0[10.0.0.5:50052] model buffer size = 10000.00 MiB
I load_tensors: offloaded 25/25 layers to GPU
I load_tensors:        CUDA0 model buffer size =   500.00 MiB
"""


def test_experts_on_the_cpu_count_as_its_weights():
    devices = [DeviceShare(5, 10000, "RPC0", "w-g0-0"), DeviceShare(56, 21000, "CUDA0", "")]
    assert parse_placement(LOG) == LayerPlacement(61, LayerShare(0, 50401), devices)


def test_a_log_that_is_cut_anywhere_gives_a_placement_or_none():
    placements = [parse_placement(LOG[:end]) for end in range(len(LOG))]
    assert placements[0] is None
    assert {
        each.cpu.layers + sum(device.layers for device in each.devices) for each in placements if each
    } == {61}

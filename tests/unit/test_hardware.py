from vllm_neuron.machine import hardware


def test_a_container_limits_the_hosts_memory(tmp_path, monkeypatch):
    version_2, version_1 = tmp_path / "memory.max", tmp_path / "memory.limit_in_bytes"
    monkeypatch.setattr(hardware, "MEMORY_LIMITS", (version_2, version_1))
    whole = hardware.host_bytes()
    version_2.write_text("max\n")
    version_1.write_text("9223372036854771712\n")  # Each version's way to say "no limit".
    assert hardware.host_bytes() == whole > 1 << 20
    version_1.write_text("4096\n")
    assert hardware.host_bytes() == 4096

import pytest

from gpumatrix.errors import did_you_mean
from gpumatrix.matrix.gpu_spec import GpuSpec, marker_spec, parse_capability, parse_memory
from gpumatrix.matrix.quantities import parse_bytes, parse_duration

FLEET = {
    "Tesla T4": ((7, 5), 15360),
    "NVIDIA A100-SXM4-80GB": ((8, 0), 81920),
    "NVIDIA L4": ((8, 9), 23034),
    "NVIDIA L40S": ((8, 9), 46068),
    "NVIDIA H100 80GB HBM3": ((9, 0), 81559),
    "NVIDIA H200": ((9, 0), 143771),
    "NVIDIA B200": ((10, 0), 183359),
    "Rubin": ((10, 7), 250000),
    "NVIDIA GeForce RTX 5090": ((12, 0), 32607),
}
T4, A100, L4, L40S, H100, H200, B200, RUBIN, RTX5090 = FLEET


def accepted(spec):
    return [name for name, (capability, memory) in FLEET.items() if spec.accepts(capability, memory, name, False)]


@pytest.mark.parametrize(
    ("text", "cards"),
    [
        *((text, [H100, H200]) for text in ("hopper", "Hopper", "9.0", "9", "90", "sm_90", "SM90a", "== 9.0")),
        ("ampere", [A100]),
        ("Ada Lovelace", [L4, L40S]),
        ("blackwell", [B200]),
        ("blackwell-rtx", [RTX5090]),
        ("sm_100", [B200]),
        (">=10.0", [B200, RUBIN, RTX5090]),
        ("10.0+", [B200, RUBIN, RTX5090]),
        (">8.0, <10.0, !=8.9", [H100, H200]),
        ("7.5, 10.0", [T4, B200]),
        ("H100", [H100]),
        ("H20", []),
        ("nvidia l4", [L4]),
        ("a100", [A100]),
        ("RTX5090", [RTX5090]),
    ],
)
def test_a_capability_picks_its_cards(text, cards):
    assert accepted(parse_capability(text)) == cards


@pytest.mark.parametrize("text", ["", "9.", "9.00", "12.10", "~=9.0", ">=9.0,", ">=hopper", ">9.0,<8.0", "8.0,>9.0"])
def test_a_bad_capability_is_refused(text):
    with pytest.raises(ValueError, match="expected"):
        parse_capability(text)


def test_memory_is_a_decimal_minimum_or_bounds():
    assert H100 in accepted(GpuSpec(memory_bounds=parse_memory("80GB")))
    assert H100 not in accepted(GpuSpec(memory_bounds=parse_memory("80 GiB")))
    assert accepted(GpuSpec(memory_bounds=parse_memory(">=16GB,<20GB"))) == [T4]


@pytest.mark.parametrize("text", ["80", "==80GB", ">20GB,<16GB", "lots"])
def test_bad_memory_is_refused(text):
    with pytest.raises(ValueError, match="80GB"):
        parse_memory(text)


def test_names_and_slices():
    assert accepted(GpuSpec(name="*h?00*")) == [H100, H200]
    for mig, expected in {None: [True, True], True: [False, True], False: [True, False]}.items():
        assert [GpuSpec(mig=mig).accepts((9, 0), 9984, H100, is_slice) for is_slice in (False, True)] == expected


@pytest.mark.parametrize("capability", ["9.0", 9.0, 9, 90, (9, 0), [9, 0], "sm_90", ">=9.0"])
def test_a_markers_bare_capability_is_a_minimum(capability):
    assert accepted(marker_spec(None, capability)) == [H100, H200, B200, RUBIN, RTX5090]


@pytest.mark.parametrize("capability", ["==9.0", "hopper", "sm_90a"])
def test_a_marker_can_be_exact(capability):
    assert accepted(marker_spec(None, capability)) == [H100, H200]


def test_a_markers_memory():
    assert marker_spec(None, None) == GpuSpec()
    assert len({marker_spec("16GiB", None), marker_spec(16 * 2**30, None)}) == 1


@pytest.mark.parametrize(("memory", "capability"), [(80, None), (True, None), (None, True), (None, ()), (None, {})])
def test_a_bad_marker_names_its_argument(memory, capability):
    with pytest.raises(ValueError, match="^capability: expected" if memory is None else "^memory: expected"):
        marker_spec(memory, capability)


def test_descriptions():
    assert GpuSpec().describe() == "any GPU"
    assert parse_capability("blackwell").describe() == "compute capability 10.0 or 10.3"
    assert marker_spec("80GB", 9.0).describe() == "compute capability 9.0 or later and at least 80 GB"
    assert marker_spec("<16GiB", None).describe() == "less than 16 GiB"


@pytest.mark.parametrize(
    ("text", "cuda", "architectures"),
    [
        ("blackwell", "12.4.1", ()),
        ("blackwell", "12.8.1", ((10, 0),)),
        ("blackwell", "12.10.0", ((10, 0), (10, 3))),
        ("blackwell", None, ((10, 0), (10, 3))),
        ("ampere", "13.0.2", ((8, 0), (8, 6))),
        ("8.7", "13.0.2", ((8, 7),)),
        (">=8.9", "12.4.1", ((8, 9), (9, 0))),
        ("volta", "12.8.1", ((7, 0),)),
        ("volta", "13.0.2", ()),
        ("10.7", "12.4.1", ()),
    ],
)
def test_architectures(text, cuda, architectures):
    assert parse_capability(text).architectures(cuda) == architectures


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("10 min", 600), ("1H", 3600), ("1h 30m", 5400), ("500ms", 0.5)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-1", "10:00", "1,5h", "1h30", "inf", "nan", "m", "400d"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="90s, 10m"):
        parse_duration(text)


@pytest.mark.parametrize(("text", "size"), [("80GB", 80 * 10**9), ("80 GiB", 80 * 2**30), ("1.5g", 15 * 10**8)])
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "80", "0GB", "-1GB", "1,5GB", "80 GX"])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="with a unit"):
        parse_bytes(text)


def test_did_you_mean():
    assert did_you_mean("HOPER", ["ada", "hopper"]) == ' Did you mean "hopper"?'
    assert did_you_mean("zzz", ["ada", "hopper"]) == ""


@pytest.mark.parametrize(
    ("card", "name", "matches"),
    [
        ("A100", "GRID A100D-40C", True),
        ("A100", "GRID A100DX-1-10C MIG 1g.10gb", True),
        ("H100", "NVIDIA H100XM-80C", True),
        ("L40S", "NVIDIA L40S-48Q", True),
        ("L40", "NVIDIA L40S-48Q", False),
        ("A10", "GRID A100D-40C", False),
    ],
)
def test_a_vgpu_counts_as_its_card(card, name, matches):
    spec = parse_capability(card)
    assert spec.accepts(spec.capabilities[0], 40000, name, False) == matches


@pytest.mark.parametrize(
    ("gpu", "hardware"),
    [
        *((gpu, "AMD GPUs") for gpu in ("MI300X", "gfx942", "Radeon RX 7900 XTX", {"name": "*MI250*"})),
        *((gpu, "Intel GPUs") for gpu in ("Arc B580", {"capability": "gaudi3"})),
        ("tpu-v5e", "TPUs"),
    ],
)
def test_other_makers_hardware_is_not_supported(project, gpu, hardware):
    project.matrix({"targets": {"other": {"gpu": gpu}}})
    plan = project.call("plan")
    said = " ".join(plan.output.split())
    assert plan.code == 2 and f"is not supported: gpumatrix runs on NVIDIA GPUs only, not on {hardware}" in said
    assert "Did you mean" not in said

import subprocess
import sys

import pytest

from converters.errors import EngineryError
from converters.settings.precision import Scheme
from targets.catalogue.lookup import releases_for, resolve_platform
from targets.catalogue.operators import operators_of
from targets.catalogue.tables import load_catalogue
from targets.scheme import scheme_for
from targets.settings.catalogue import CatalogueAdditions
from targets.settings.graph import GraphOptions, PlatformChoice
from tests.targets.graphs import platform


@pytest.mark.parametrize(
    ("names", "version", "opset"),
    [
        ({"board": "jetson-orin-nano", "release": "jetpack-6.2"}, "10.3.0", 20),
        ({"release": "JetPack 6.2.1"}, "10.3.0", 20),
        ({"release": "jetpack-4.6"}, "8.0.1", 13),
        ({"release": "jetpack-4.6.4"}, "8.2.1", 13),
        ({"release": "jetpack-4.6.x"}, "8.2.1", 13),
        ({"board": "jetson-nano"}, "8.2.1", 13),
        ({"board": "Xavier NX", "release": "jetpack-5.1.2"}, "8.5.2", 17),
        ({"board": "drive-orin", "release": "driveos-6.0.5"}, "8.4.12", 17),
        ({"release": "drive-os-6.0.8.1"}, "8.6.11", 17),
        ({"release": "deepstream-5.1"}, "7.2", 11),
        ({"board": "jetson-nano", "release": "deepstream-5.1"}, "7.1.3", 11),
        ({"release": "jetpack-7.2", "tensorrt": "11.4.1"}, "11.4.1", 24),
        ({"tensorrt": "8.5.3.1"}, "8.5.3", 17),
        ({"board": "NVIDIA Jetson Nano Developer Kit"}, "8.2.1", 13),
        ({"board": "AGX Orin 32GB", "release": "JP 6.2+b77"}, "10.3.0", 20),
        ({"release": "jetpack 5.1.2-b104"}, "8.5.2", 17),
        ({"release": "DS 7.1"}, "10.3.0", 20),
        ({"tensorrt": "8.5.2.2-1+cuda11.4"}, "8.5.2", 17),
        ({"tensorrt": "TensorRT v8502"}, "8.5.2", 17),
        ({"tensorrt": "v100300"}, "10.3.0", 20),
        ({"tensorrt": "RTX 1.7"}, None, 24),
        ({"tensorrt": "10.10"}, "10.10", 22),
        ({"tensorrt": "10.1"}, "10.1", 20),
        ({"tensorrt": "11"}, "11", 24),
        ({"tensorrt": "11.5"}, "11.5", 24),
        ({"board": "Jetson T4000", "release": "jetpack-7.1"}, "10.13", 23),
        ({"board": "IGX Thor", "release": "deepstream-9.2"}, "10.16", 24),
        ({"release": "deepstream-9.2"}, "10.16", 24),
        ({"board": "DGX Spark", "release": "deepstream-9.1"}, "10.16", 24),
        ({"board": "dgx-spark", "tensorrt": "rtx"}, None, 24),
        ({"board": "drive-thor", "release": "DriveOS 7.2.5"}, "11.0.1", 24),
        ({"board": "drive-orin", "release": "DriveOS 7.0"}, "10", 20),
    ],
)
def test_names_resolve(names, version, opset):
    found = platform(**names)
    assert (found.tensorrt, found.opset) == (version, opset)


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ({"board": "jetson-orin-nanno", "release": "jetpack-6.2"}, "Did you mean 'jetson-orin-nano'"),
        ({"release": "jetpak-6.2"}, "Did you mean 'jetpack-6.2'"),
        ({"release": "drive-os-6.0.11"}, "no release"),
        ({"release": "JetPack 5"}, "not one release.*\n.*jetpack-5.0, jetpack-5.1, jetpack-5.1.2\\."),
        ({"release": "L4T 35.4.1"}, "Jetson Linux.*\n.*apt list"),
        ({"board": "agx-orin", "release": "deepstream-6.4"}, "catalogue has no release"),
        ({"board": "jetson-nano", "tensorrt": "10.3"}, "last release has 8.2.1"),
        ({"tensorrt": "8.7"}, "no TensorRT '8.7'"),
        ({"tensorrt": "12.0"}, "catalogue:"),
        ({"tensorrt": "rtz"}, "Did you mean 'rtx'"),
        (
            {"board": "jetson-nano", "release": "jetpack-6.2"},
            "does not run on jetson-nano.*\n.*jetpack-4.6.1",
        ),
        ({"board": "jetson-orin-nano"}, "several releases.*\n.*jetpack-6.2"),
        ({"board": "jetson-orin-nano", "tensorrt": "rtx"}, "do not run on jetson-orin-nano"),
        ({"board": "nvdla", "release": "jetpack-6.2"}, "own compiler"),
        ({"board": "x86"}, "does not say which TensorRT"),
        ({}, "does not say which TensorRT"),
    ],
)
def test_wrong_names_say_what_is_right(names, said):
    with pytest.raises(EngineryError, match=said):
        platform(**names)


def test_every_row_has_a_source_and_every_pairing_resolves():
    catalogue = load_catalogue()
    for row in (*catalogue.boards.values(), *catalogue.releases.values(), *catalogue.tensorrt.values()):
        assert row.source != "your config"
        assert set(row.unverified) <= set(type(row).model_fields)
    for name, board in catalogue.boards.items():
        for release in releases_for(catalogue, board) if board.builder == "tensorrt" else ():
            found = platform(board=name, release=release)
            assert found.release == release
            assert found.too_old == (found.opset is None) == bool(found.upgrade)


@pytest.mark.parametrize("board", ["jetson-nano", None])
def test_jetpack_4_2_is_too_old_and_what_it_says_to_flash_works(board):
    old = platform(board=board, release="jetpack-4.2")
    with pytest.raises(EngineryError, match=r"too old.*\n.*Flash JetPack 4\.6"):
        scheme_for(old, GraphOptions(), "fp32")
    assert scheme_for(platform(board=board, release=old.upgrade), GraphOptions(), "fp16") == Scheme(
        precision="fp16"
    )


@pytest.mark.parametrize(
    ("names", "options", "form"),
    [
        ({"tensorrt": "7.0"}, {}, "cache"),
        ({"tensorrt": "10.16"}, {}, "cache"),
        ({"tensorrt": "8.5"}, {"int8": "qdq"}, "qdq"),
        ({"tensorrt": "11"}, {}, "qdq"),
        ({"tensorrt": "rtx"}, {}, "qdq"),
        ({"board": "nvdla"}, {}, "nvdla"),
        ({"board": "jetson-xavier-nx"}, {"dla": 1}, "cache"),
    ],
)
def test_the_form_of_int8(names, options, form):
    assert scheme_for(platform(**names), GraphOptions(**options), "int8").form == form


@pytest.mark.parametrize(
    ("names", "options", "precision", "said"),
    [
        ({"board": "jetson-nano"}, {}, "int8", "has no INT8"),
        ({"tensorrt": "rtx"}, {"int8": "cache"}, "int8", "no calibrator"),
        ({"tensorrt": "7.2"}, {"int8": "qdq"}, "int8", "needs TensorRT 8.0"),
        ({"board": "jetson-xavier-nx"}, {"int8": "qdq", "dla": 0}, "int8", "from a cache"),
        ({"board": "jetson-orin-nano", "release": "jetpack-6.2"}, {"dla": 0}, "fp16", "has no DLA"),
        ({"board": "jetson-orin-nx-8gb", "release": "jetpack-6.2"}, {"dla": 1}, "fp16", "no DLA core 1"),
        (
            {"board": "jetson-agx-orin", "release": "jetpack-7.2"},
            {"dla": 0},
            "fp32",
            "(?s)2 things.*not build for the DLA.*only in FP16",
        ),
    ],
)
def test_what_the_hardware_lacks(names, options, precision, said):
    with pytest.raises(EngineryError, match=said):
        scheme_for(platform(**names), GraphOptions(**options), precision)


@pytest.mark.parametrize(
    ("board", "version", "builds"),
    [
        ("jetson-agx-orin", "11.4.1", True),
        ("jetson-agx-orin", "11.4.0", False),
        ("jetson-agx-orin", "11.5.0", False),
        ("jetson-agx-orin", "11.3", False),
        ("jetson-orin-nx", "11.4.1", False),
        ("drive-agx-orin", "11.4.1", False),
        ("jetson-orin-nx", "10.7", True),
    ],
)
def test_the_dla_of_tensorrt_11_is_the_agx_orins_alone(board, version, builds):
    assert platform(version, board=board).builds_for_dla == builds


def test_dft_came_with_11_2_but_not_to_rtx():
    assert ["DFT" in operators_of(platform(each)) for each in ("11.1", "11.2", "rtx")] == [False, True, False]


def test_a_config_adds_its_own_rows():
    additions = CatalogueAdditions.model_validate(
        {
            "boards": {"Our-Camera": {"like": "jetson-orin-nx", "memory": "12GiB"}},
            "releases": {"our-os": {"tensorrt": "12.0.1"}},
            "tensorrt": {"12.0": {"opset": "26", "operators": "Det"}},
        }
    )
    found = resolve_platform(PlatformChoice(board="our-camera", release="our-os"), additions)
    assert (found.memory, found.dla_cores, found.tensorrt, found.opset) == (12 << 30, 2, "12.0.1", 26)
    assert "Det" in operators_of(found)
    assert "Det" not in operators_of(platform("11.0"))
    with pytest.raises(EngineryError, match="Did you mean 'jetson-nano'"):
        load_catalogue(CatalogueAdditions.model_validate({"boards": {"ours": {"like": "jetson-nan"}}}))


def test_the_scheduler_needs_no_ml_library():
    code = "import sys, targets.catalogue.lookup, targets.scheme; print({'numpy', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

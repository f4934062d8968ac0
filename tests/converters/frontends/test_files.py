import pytest

from converters.errors import EngineryError
from converters.frontends.extras import require_extra
from converters.frontends.files import check_file


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 46758\n",
            "LFS pointer.* 46,758 bytes",
        ),
        (b"/annex/objects/MD5E-s1--0.pt\n", "git-annex pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "is a web page"),
        (b"PK\x03\x04" + bytes(100), "is truncated at 104 bytes"),
    ],
)
def test_a_stand_in_for_the_real_file_is_named(tmp_path, content, cause):
    (tmp_path / "best.pt").write_bytes(content)
    with pytest.raises(EngineryError, match=cause):
        check_file(tmp_path / "best.pt")


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "best.pth").touch()
    with pytest.raises(EngineryError, match=r"Did you mean 'best\.pth'"):
        check_file(tmp_path / "best.pt")
    with pytest.raises(EngineryError, match="is a folder"):
        check_file(tmp_path)


def test_a_missing_extra_says_what_to_install():
    with pytest.raises(EngineryError, match=r"(?s)needs absent_module, .*-m pip install torch "):
        require_extra("torch", "json", "absent_module")

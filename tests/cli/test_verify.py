"""glisk verify"""

import shutil

import pytest
from support.checkpoints.oracle import edit_json
from support.media.visual import movie, picture

from glisk.cli import main


@pytest.fixture
def files(tmp_path):
    picture(200, 120).save(tmp_path / "a.png")
    (tmp_path / "b.mov").write_bytes(movie(80, 60, 20, 5).content)
    return [str(tmp_path / "a.png"), str(tmp_path / "b.mov")]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "glm4v", "ernie4_5_vl_moe"])
def test_a_right_model_passes(tiny, files, capsys, family):
    assert main(["verify", str(tiny(family)), *files, "--steps", "4", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert out.count("equal prompt ids") == out.count("mean KL") == 3 and "Glisk matches" in out


@pytest.mark.parametrize("fault", ["rotary", "template"])
def test_a_wrong_one_fails(tiny, tmp_path, capsys, fault):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    if fault == "rotary":
        edit_json(folder / "config.json", lambda config: config.update(rope_theta=110.0))
    else:
        (folder / "chat_template.jinja").write_text(
            "!" + (folder / "chat_template.jinja").read_text()
        )
    assert main(["verify", str(folder), "--reference", str(tiny("qwen2_vl")), "--steps", "4"]) == 1
    out = capsys.readouterr().out
    assert "does NOT match" in out and ("DIFFER from token 0" in out) == (fault == "template")


def test_a_file_that_the_model_cannot_take_is_named(tiny, files, capsys):
    assert main(["verify", str(tiny("gemma3")), *files]) == 1
    assert "b.mov: this model takes no videos" in capsys.readouterr().err


def test_a_limit_that_the_reference_lacks_is_named(tiny, capsys):
    assert main(["verify", str(tiny("smolvlm")), "--steps", "1", "--max-image-tokens", "4"]) == 1
    assert "The reference has no --max-image-tokens" in capsys.readouterr().out

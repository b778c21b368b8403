import subprocess
import sys

TESTS = """
import pytest
def test_expected(): pytest.skip("this CPU runs it")
def test_in_its_body(): pytest.skip("no browser")
@pytest.mark.skip(reason="no compiler")
def test_marked(): pass
"""


def test_an_unexpected_skip_fails(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    plugins = ["-pno:locust", "-pno:cacheprovider", "-ptests.skips"]
    command = [sys.executable, "-m", "pytest", *plugins, tmp_path / "test_some.py"]
    result = subprocess.run([*command, "--expected-skips", "this CPU"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "1 failed, 1 skipped, 1 error" in result.stdout

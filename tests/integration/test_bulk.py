"""`sigmaserve generate` as a process, with local workers and with servers, across kills and restarts."""

import json
import random
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image

from testing.images import make_smooth_image
from testing.server import API_KEY, SIGMASERVE, get_environment, get_pixels, wait_until
from tests.support.faulty import start_faulty_server

REQUEST_OPTIONS = ("--seeds", "0-199, 500", "--class-label", "none", "--eta", 0.5, "--steps", 5)
LOCAL_OPTIONS = ("--device", "cpu", "--precision", "fp32")
IMAGE_COUNT = 201


def start_generate(directory, *arguments, **popen_options):
    command = [SIGMASERVE, "generate", "--out", directory, *map(str, arguments)]
    env = get_environment() | {"TEST_FAULTY_MODEL": "1", "SIGMASERVE_API_KEY": API_KEY}
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options
    )


def wait_for_success(process):
    """Return the process's stdout."""
    stdout, stderr = process.communicate(timeout=200)
    assert process.returncode == 0, stderr
    return stdout


def wait_for_error(process):
    """Return the message of the process's last log record."""
    _, stderr = process.communicate(timeout=200)
    assert process.returncode == 1, stderr
    assert "Traceback" not in stderr
    return json.loads(stderr.splitlines()[-1])["message"]


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def read_npz(directory):
    with np.load(directory / "images.npz") as archive:
        return archive["arr_0"]


def count_images(directory):
    return len(list(directory.glob("images/*.png")))


def wait_for_new_images(directory, rng):
    target_count = count_images(directory) + rng.randint(1, 25)
    wait_until(lambda: count_images(directory) >= target_count)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("faulty")


@pytest.fixture(scope="module")
def reference_directory(model_directory, tmp_path_factory):
    """The output of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("reference")
    stdout = wait_for_success(start_generate(directory, f"faulty={model_directory}", *LOCAL_OPTIONS, *REQUEST_OPTIONS))
    assert "eta 0.5" in stdout
    assert "5 evaluations per image" in stdout
    return directory


@pytest.fixture
def start_remote(multi_model_server):
    def start_with_server(directory, *arguments, **popen_options):
        return start_generate(directory, "--server", multi_model_server.url, *arguments, **popen_options)

    return start_with_server


def test_output_contains_images_npz_and_grid(reference_directory):
    filenames = {path.name for path in reference_directory.iterdir()}
    assert filenames == {"images", "images.npz", "sheet.png", "manifest.json", ".lock"}
    images = [read_pixels(reference_directory / f"images/{seed}.png") for seed in (*range(200), 500)]
    assert np.array_equal(read_npz(reference_directory), images)
    assert np.array_equal(read_pixels(reference_directory / "sheet.png")[2:66:8, 68:132:8], images[1])


def test_killed_local_run_resumes_to_identical_output(model_directory, reference_directory, tmp_path):
    arguments, rng = (f"faulty={model_directory}", *LOCAL_OPTIONS, *REQUEST_OPTIONS), random.Random(0)
    for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        process = start_generate(tmp_path, *arguments)
        wait_for_new_images(tmp_path, rng)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("images/*.png")}
    assert 0 < len(modification_times) < IMAGE_COUNT
    wait_for_success(start_generate(tmp_path, *arguments))
    assert read_files(tmp_path) == read_files(reference_directory)
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times


def test_remote_run_survives_kills_restart_dead_replica_and_full_queue(model_directory, reference_directory, tmp_path):
    rng = random.Random(1)
    with start_faulty_server(model_directory) as dead_server:
        dead_url = dead_server.url
    with start_faulty_server(model_directory) as server:
        port, arguments = server.port, ("--server", server.url, "--server", dead_url, *REQUEST_OPTIONS)
        for _ in range(3):
            process = start_generate(tmp_path, *arguments)
            wait_for_new_images(tmp_path, rng)
            process.kill()
            process.communicate()
        process = start_generate(tmp_path, *arguments)
        wait_for_new_images(tmp_path, rng)
    assert count_images(tmp_path) < IMAGE_COUNT
    with start_faulty_server(model_directory, "--max-queue", 0, port=port) as restarted_server:
        wait_for_success(process)
        assert restarted_server.get_metric("requests_total", status="429") > 0
    assert read_files(tmp_path) == read_files(reference_directory)


def test_rerun_generates_only_missing_images(start_remote, multi_model_server, tmp_path):
    wait_for_success(start_remote(tmp_path, "--seeds", "0-9"))
    expected_files, modification_time = read_files(tmp_path), (tmp_path / "images.npz").stat().st_mtime_ns
    assert "10 images, 10 already exist" in wait_for_success(start_remote(tmp_path, "--seeds", "0-9"))
    assert (tmp_path / "images.npz").stat().st_mtime_ns == modification_time
    assert np.array_equal(read_npz(tmp_path), get_pixels(multi_model_server.generate(seed=0, n=10)))

    (tmp_path / "images/3.png").unlink()
    (tmp_path / "images/5.png").write_bytes(b"")
    (tmp_path / "images/.77.png.part").write_bytes(b"partial")
    assert "10 images, 8 already exist" in wait_for_success(start_remote(tmp_path, "--seed", 0, "--n", 10))
    assert read_files(tmp_path) == expected_files

    shutil.rmtree(tmp_path / "images")
    wait_for_success(start_remote(tmp_path, "--seeds", "0-9", "--eta", 1))
    assert np.array_equal(read_npz(tmp_path), get_pixels(multi_model_server.generate(seed=0, n=10, eta=1)))


def test_changed_settings_are_rejected_by_name(start_remote, tmp_path):
    wait_for_success(start_remote(tmp_path, "--eta", 0.5))
    expected_files = read_files(tmp_path)
    assert "eta was 0.5, now 1.0" in wait_for_error(start_remote(tmp_path, "--eta", 1))
    assert "weights_hash was" in wait_for_error(start_remote(tmp_path, "pets", "--eta", 0.5))
    assert read_files(tmp_path) == expected_files
    manifest = json.loads(expected_files["manifest.json"])
    for changes, message in [
        ({"settings": manifest["settings"] | {"precision": "fp16"}}, "precision was 'fp16'"),
        ({"settings": manifest["settings"] | {"plan": "5-abc"}}, "plan was '5-abc', now none"),
        ({"settings": manifest["settings"] | {"preconditioning": "x0"}}, "was 'x0', now 'v "),
        ({"format": 4}, "not a manifest of format 1 to 3"),
    ]:
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | changes))
        assert message in wait_for_error(start_remote(tmp_path, "--eta", 0.5))
    (tmp_path / "manifest.json").unlink()
    assert "no manifest.json" in wait_for_error(start_remote(tmp_path, "--eta", 0.5))


def test_full_disk_reports_error_and_keeps_finished_images(start_remote, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    directory, expected_directory = tmp_path / "resumed", tmp_path / "expected"
    assert "Cannot write" in wait_for_error(start_remote(directory, "--seeds", "0-39", preexec_fn=limit_file_size))
    assert "40 images, 40 already exist" in wait_for_success(start_remote(directory, "--seeds", "0-39"))
    wait_for_success(start_remote(expected_directory, "--seeds", "0-39"))
    assert read_files(directory) == read_files(expected_directory)


def test_prompts_can_be_appended_but_not_changed(start_remote, multi_model_server, tmp_path):
    prompts_path, directory = tmp_path / "prompts.txt", tmp_path / "out"

    def start_with_prompts(text):
        prompts_path.write_text(text)
        return start_remote(directory, "text", "--prompts", prompts_path, "--seeds", "7,8")

    message = wait_for_error(start_with_prompts("a fox\n" + "x" * 451))
    assert "Line 2 of the prompts file: prompt has 451 tokens" in message
    wait_for_success(start_with_prompts("a fox\n\na cat"))
    assert "line 1 was 'a fox', now 'a dog'" in wait_for_error(start_with_prompts("a dog\n\na cat"))
    wait_for_success(start_with_prompts("a fox\n\na cat\na dog"))
    assert sorted(read_files(directory / "images")) == [f"{line}-{seed}.png" for line in (1, 3, 4) for seed in (7, 8)]
    expected = get_pixels(multi_model_server.generate(model="text", prompt="a cat", seed=8))[0]
    assert np.array_equal(read_pixels(directory / "images/3-8.png"), expected)


def test_table_rows_give_the_images_of_equal_requests(start_remote, multi_model_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    prompts_path, directory = tmp_path / "prompts.csv", tmp_path / "out"
    prompts_path.write_text("prompt;negative;width;sampler;notes\ncafé;blurry;;;x\na cat;;16;heun;y", encoding="cp1252")
    options = "--prompts", prompts_path, "--encoding", "cp1252", "--eta", 1
    wait_for_success(start_remote(directory, "text", *options))
    requests = (
        {"prompt": "café", "negative_prompt": "blurry", "eta": 1},
        {"prompt": "a cat", "width": 16, "sampler": "heun"},
    )
    for line_number, fields in enumerate(requests, 2):
        expected = get_pixels(multi_model_server.generate(model="text", seed=0, **fields))[0]
        assert np.array_equal(read_pixels(directory / f"images/{line_number}-0.png"), expected)


def test_img2img_output_has_source_size(start_remote, tmp_path):
    make_smooth_image(30, 20).save(source_path := tmp_path / "source.png")
    wait_for_success(start_remote(tmp_path / "out", "--image", source_path, "--format", "JPG", "--seeds", "1-2"))
    assert read_pixels(tmp_path / "out/images/2.jpeg").shape == (20, 30, 3)


def test_flagged_images_leave_empty_markers(start_remote, tmp_path):
    assert "flagged 2" in wait_for_success(start_remote(tmp_path, "filtered", "--seeds", "1-2"))
    assert read_files(tmp_path / "images") == {"1.flagged": b"", "2.flagged": b""}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--sampler", "heun", "--eta", 1), "eta does not apply to sampler=heun"),
        (("--precision", "fp32"), "--precision configures local workers"),
        (("--api-key", "wrong"), "requires a valid API key"),
        (("--prompts", "/nowhere.txt"), "Cannot read /nowhere.txt"),
        (("other",), "Unknown model other"),
    ],
)
def test_invalid_option_exits_with_one_message(start_remote, tmp_path, arguments, message):
    assert message in wait_for_error(start_remote(tmp_path, *arguments))

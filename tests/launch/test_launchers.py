"""The launchers, as far as they go with no cluster. `test_slurm.py` has a real one."""

import http.server
import json
import os
import re
import shlex
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading

import pytest

from tests.helpers import ROOT

LAUNCH = ROOT / "launch"
AWKWARD = [
    "data.path=my corpus, café (a=1)/*.txt",
    'eval.prompt=it\'s "$HOME" `id` $(HOSTNAME) $$ \\ ; & | > x\nsecond line',
    "rules.vocab=[]",
    "~data.cache_dir",
    "--config-dir",
    "my configs",
]
VARIABLE = "NCCL_IB_HCA==mlx5_0,mlx5_1 '$(HOME)' $$"


def launch(script, *arguments, code=0, **options):
    """`script` is a file of launch/, or a launcher of the `fp8train` command."""
    program = [sys.executable] * script.endswith(".py") + [LAUNCH / script]
    if "." not in script:
        program = [sys.executable, "-m", "fp8train", "launch", script]
    done = subprocess.run([*program, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def stand_in(folder, name, source):
    """An environment in which the program `name` is this Python source."""
    (folder / name).write_text(f"#!{sys.executable}\n{source}")
    (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_the_shell_scripts_pass_shellcheck(needs):
    needs("shellcheck")
    subprocess.run(["shellcheck", *LAUNCH.rglob("*.sh")], check=True)


def test_local_gives_each_process_its_place_and_the_overrides():
    words = shlex.split(launch("local.py", *AWKWARD[:2], "-n", "3", "--dry-run", *AWKWARD[2:]))
    size = len(words) // 3
    for index in range(3):
        coordinator, *rest = words[index * size : (index + 1) * size]
        assert coordinator == words[0] and "COORDINATOR=127.0.0.1:" in coordinator
        place = ["FP8TRAIN_NUM_PROCESSES=3", f"FP8TRAIN_PROCESS_ID={index}"]
        assert rest == [*place, sys.executable, str(ROOT / "train.py"), *AWKWARD]


def test_slurms_dry_run_prints_a_line_that_a_shell_reads_back(tmp_path):
    printed = launch("slurm.sh", *AWKWARD, "--dry-run")
    assert "#SBATCH --signal=B:USR1@300" in printed
    environment = stand_in(tmp_path, "srun", "import json, sys; print(json.dumps(sys.argv))")
    seen = json.loads(subprocess.check_output(["bash", "-c", printed], env=environment))
    assert seen[seen.index("fp8train") :] == ["fp8train", "train", *AWKWARD]


def test_the_command_submits_the_script_with_the_variables_and_the_overrides(tmp_path):
    sbatch = """import os, sys
assert sys.argv[1:4] == ["--nodes=2", "--time=1:00", "--qos=high"], sys.argv
os.environ["PATH"] = os.path.dirname(sys.argv[0]) + ":" + os.environ["PATH"]
os.execvpe("bash", ["bash", *sys.argv[4:]], os.environ | {"SLURM_JOB_ID": "1"})"""
    srun = "import os, sys; os.execvp('env', sys.argv[sys.argv.index('env'):])"
    trainer = "import json, os, sys; print(json.dumps([os.environ['NCCL_IB_HCA'], *sys.argv[1:]]))"
    for name, source in {"sbatch": sbatch, "srun": srun, "fp8train": trainer}.items():
        environment = stand_in(tmp_path, name, source)
    options = ["--nodes=2", "--time", "1:00", "--sbatch=--qos=high", "--env", VARIABLE, *AWKWARD]
    seen = json.loads(launch("slurm", *options, env=environment))
    assert seen == [VARIABLE.partition("=")[2], "train", *AWKWARD]
    printed = launch("slurm", "--dry-run", *options)
    assert json.loads(subprocess.check_output(["bash", "-c", printed], env=environment)) == seen


@pytest.mark.parametrize("script", ["local", "docker.py", "slurm", "slurm.sh", "kubernetes.py"])
def test_each_takes_variables(script):
    assert "--env NCCL_DEBUG" not in launch(script, "--dry-run", "--env", "NCCL_DEBUG=WARN")
    assert "WARN" in launch(script, "--dry-run", "--env=NCCL_DEBUG=WARN")
    assert "is not NAME=VALUE" in launch(script, "--dry-run", "--env", "NCCL DEBUG=1", code=2)


@pytest.mark.parametrize("script", ["local.py", "docker.py", "slurm.sh", "kubernetes.py"])
def test_none_writes_a_stores_secret_into_a_job(script):
    said = launch(script, "--dry-run", "--env", "AWS_SECRET_ACCESS_KEY=hunter2", code=2)
    assert "Export it" in said and "hunter2" not in said


@pytest.mark.parametrize("script", ["local.py", "docker.py", "kubernetes.py"])
def test_the_scripts_need_only_the_standard_library(script, tmp_path):
    bare = [sys.executable, "-I", "-S", LAUNCH / script, "--dry-run", "steps=7"]
    assert b"steps=7" in subprocess.check_output(bare, cwd=tmp_path)


@pytest.mark.parametrize(("code", "tries"), [(0, 1), (1, 3), (137, 3), (2, 1), (3, 1), (143, 1)])
def test_slurm_tries_again_only_when_the_machine_failed(tmp_path, code, tries):
    source = f"open('tries', 'a').write('x'); raise SystemExit({code})"
    environment = stand_in(tmp_path, "srun", source) | {"SLURM_JOB_ID": "1"}
    launch("slurm.sh", code=code, env=environment, cwd=tmp_path)
    assert len((tmp_path / "tries").read_text()) == tries


@pytest.mark.parametrize(("saves", "code"), [(True, 143), (False, 143), (True, 1)])
def test_slurm_requeues_only_a_job_that_got_somewhere(tmp_path, saves, code):
    """One that has saved exits 1 if its mirror is behind."""
    srun = f"""import os, signal, time
print("saved step 7. To resume" * {saves}, flush=True)
os.kill(os.getppid(), signal.SIGUSR1)
while not os.path.exists("scancel.called"): time.sleep(0.01)
raise SystemExit({code})"""
    record = "import sys; open(sys.argv[0] + '.called', 'w').write(' '.join(sys.argv[1:]))"
    for name, source in {"srun": srun, "scancel": record, "scontrol": record}.items():
        environment = stand_in(tmp_path, name, source) | {"SLURM_JOB_ID": "5"}
    said = launch("slurm.sh", code=code, env=environment, cwd=tmp_path, timeout=60)
    assert (tmp_path / "scancel.called").read_text() == "--signal=TERM 5"
    assert (tmp_path / "scontrol.called").exists() == saves == ("Raise --time" not in said)


@pytest.fixture
def engine(needs):
    """A stand-in for Docker's engine, which notes the containers that the real client asks for."""
    needs("docker")
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, status=200):
            self.send_response(status)
            self.send_header("Api-Version", "1.43")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def create(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(500)

        do_HEAD = do_GET = answer
        do_POST = create
        log_message = staticmethod(lambda *arguments: None)

    with (
        tempfile.TemporaryDirectory() as folder,  # A socket's path must be short.
        socketserver.UnixStreamServer(f"{folder}/socket", Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        host = {"DOCKER_HOST": f"unix://{folder}/socket", "DOCKER_CONFIG": folder}
        yield {"PATH": os.environ["PATH"], "HOME": folder, **host}, asked
        server.shutdown()


def test_dockers_client_reads_our_flags_as_we_mean_them(engine, tmp_path):
    environment, asked = engine
    runs = tmp_path / 'my "runs", a=b'
    nodes = ["--nodes=2", "--node=0", "--coordinator=node0", f"--runs={runs}", f"--data={tmp_path}"]
    environment |= {"NCCL_DEBUG": "INFO", "NCCL_IB_HCA": "outranked", "OTHER": "1"}
    launch(
        "docker.py", *nodes, "--env", VARIABLE, *AWKWARD, code=125, env=environment, cwd=tmp_path
    )

    board, trainer = asked
    only_loopback = {"6006/tcp": [{"HostIp": "127.0.0.1", "HostPort": "6006"}]}
    assert board["HostConfig"]["PortBindings"] == only_loopback
    assert trainer["Cmd"] == ["train", *AWKWARD]
    assert sorted(trainer["Env"]) == [
        "FP8TRAIN_COORDINATOR=node0:29500",
        "FP8TRAIN_NUM_PROCESSES=2",
        "FP8TRAIN_PROCESS_ID=0",
        "FP8TRAIN_REQUIRE_GPU=1",
        "NCCL_DEBUG=INFO",
        VARIABLE,
    ]
    host = trainer["HostConfig"]
    assert (host["NetworkMode"], host["ShmSize"]) == ("host", 16 * 2**30)
    assert [(gpus["Count"], gpus["Capabilities"]) for gpus in host["DeviceRequests"]] == [
        (-1, [["gpu"]])
    ]
    assert {"Name": "memlock", "Soft": -1, "Hard": -1} in host["Ulimits"]
    mounts = {mount["Target"]: (mount["Source"], "ReadOnly" in mount) for mount in host["Mounts"]}
    assert mounts["/workspace/runs"] == (str(runs), False)
    assert mounts["/workspace/data"] == (str(tmp_path), True)


def test_dockers_dry_run_shows_no_secret_and_makes_no_folder(tmp_path):
    keys = ("HF_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN")
    environment = os.environ | dict.fromkeys([*keys, "WANDB_DIR"], "hunter2")
    printed = launch("docker.py", "--dry-run", *AWKWARD, env=environment, cwd=tmp_path)
    assert shlex.split(printed)[-len(AWKWARD) :] == AWKWARD
    assert all(f"--env={key}" in printed for key in keys) and "hunter2" not in printed
    assert "WANDB_DIR" not in printed
    assert "--network=host" not in printed and not list(tmp_path.iterdir())
    assert "needs --coordinator" in launch("docker.py", "--nodes=2", code=2)


def test_docker_gives_a_stores_keys_only_to_a_run_that_names_the_store(tmp_path):
    for name in (".aws/credentials", "google.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("hunter2")
    environment = {"HOME": str(tmp_path), "AWS_SECRET_ACCESS_KEY": "hunter2"}
    environment |= {"AWS_CONFIG_FILE": "gone", "GOOGLE_APPLICATION_CREDENTIALS": "google.json"}
    none, s3, gcs = (
        launch("docker.py", "--dry-run", override, env=environment, cwd=tmp_path)
        for override in ("steps=1", "checkpoint.mirror=s3://b/run", "data.path=gs://b/data")
    )
    assert "AWS" not in none + gcs and "GOOGLE" not in none + s3 and "hunter2" not in s3 + gcs
    assert "--env=AWS_SECRET_ACCESS_KEY " in s3 and "AWS_CONFIG_FILE" not in s3
    for printed, name, file in (
        (s3, "AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
        (gcs, "GOOGLE_APPLICATION_CREDENTIALS", "google.json"),
    ):
        inside = re.search(rf"--env={name}=(\S+)", printed)[1]
        assert f"source={tmp_path / file},target={inside},readonly" in printed


def test_docker_hands_on_a_signal_and_then_stops_tensorboard(tmp_path):
    docker = """import os, signal, sys, time
print(sys.argv[1], "--detach" in sys.argv, file=open("calls", "a"))
if "train" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(30)"""
    environment = stand_in(tmp_path, "docker", docker)
    launch("docker.py", code=128 + signal.SIGTERM, env=environment, cwd=tmp_path)
    assert (tmp_path / "calls").read_text().splitlines() == ["run True", "run False", "stop False"]


@pytest.fixture(scope="module")
def manifests():
    options = ["--name=llama", "--nodes=4", "--secret=hub", "--resource=memory=64Gi"]
    options += ["--rdma", "--annotation=example.org/networks=a=b", "--env", VARIABLE]
    options += ["--key-files=cloud", "--service-account=trainer"]
    items = json.loads(launch("kubernetes.py", "--dry-run", *options, *AWKWARD))["items"]
    return {item["kind"]: item for item in items}


@pytest.mark.parametrize("version", ["1.29", "1.31"])
def test_the_manifests_fit_kubernetes_schemas(manifests, needs, version):
    schemas = needs(module="kubernetes_validate")
    assert list(manifests) == ["PersistentVolumeClaim", "Service", "Job"]
    for manifest in manifests.values():
        schemas.validate(manifest, version, strict=True)
    with pytest.raises(schemas.ValidationError):
        schemas.validate(manifests["Job"] | {"spec": {"paralelism": 4}}, version, strict=True)


def test_the_pods_user_gets_each_folder_of_a_new_volume(manifests, tmp_path):
    pod = manifests["Job"]["spec"]["template"]["spec"]
    (first,), (container,) = pod["initContainers"], pod["containers"]
    assert first["securityContext"]["runAsUser"] == 0
    *shell, script = first["command"]
    script = script.replace(first["volumeMounts"][0]["mountPath"], str(tmp_path))
    subprocess.run([*shell, script], check=True)
    folders = [x["subPath"] for x in container["volumeMounts"] if x["name"] == "shared"]
    assert len(folders) == 3
    for stat in ((tmp_path / name).stat() for name in folders):
        assert stat.st_uid == pod["securityContext"]["fsGroup"] or stat.st_mode & 0o7 == 0o7


def test_the_pods_get_their_role_and_their_key_files(manifests):
    pod = manifests["Job"]["spec"]["template"]["spec"]
    (keys,) = (
        x["name"] for x in pod["volumes"] if x.get("secret", {}).get("secretName") == "cloud"
    )
    (mount,) = (x for x in pod["containers"][0]["volumeMounts"] if x["name"] == keys)
    assert (mount["mountPath"], mount["readOnly"]) == ("/run/secrets/fp8train", True)
    assert pod["serviceAccountName"] == "trainer"


def test_the_pods_find_each_other_and_their_run(manifests):
    job, service = manifests["Job"]["spec"], manifests["Service"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 4, 4)
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == job["template"]["metadata"]["labels"]
    assert pod["subdomain"] == service["metadata"]["name"]
    coordinator, count, index, *others = container["env"]
    assert (coordinator["value"], count["value"]) == ("llama-0.llama:29500", "4")
    assert index["name"] == "FP8TRAIN_PROCESS_ID" and "completion-index" in str(index["valueFrom"])
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8", "memory": "64Gi"}

    def as_the_kubelet_expands(text):
        return re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "?", text)

    arguments = list(map(as_the_kubelet_expands, container["args"]))
    assert arguments == ["train", "run_dir=runs/llama", "timeout.arrival=1800", *AWKWARD]
    assert [f"{x['name']}={as_the_kubelet_expands(x['value'])}" for x in others] == [
        "FP8TRAIN_REQUIRE_GPU=1",
        "LD_LIBRARY_PATH=/usr/local/nvidia/lib64",
        VARIABLE,
    ]


def test_only_rdma_makes_a_pod_root(manifests):
    def rights(job):
        pod = job["spec"]["template"]["spec"]
        added = pod["containers"][0]["securityContext"].get("capabilities")
        return pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsNonRoot"], added

    assert rights(manifests["Job"]) == (0, False, {"add": ["IPC_LOCK"]})
    plain = launch("kubernetes", "--dry-run", "--gpus=0")
    assert rights(json.loads(plain)["items"][-1]) == (1000, True, None)
    assert "REQUIRE_GPU" not in plain


def test_kubernetes_applies_what_its_dry_run_shows(tmp_path):
    environment = stand_in(tmp_path, "kubectl", "import sys; print(sys.argv[1:], sys.stdin.read())")
    options = ["--claim=ours", "--namespace=ml", "steps=5"]
    shown = launch("kubernetes.py", "--dry-run", *options)
    applied = launch("kubernetes.py", *options, env=environment)
    assert applied == f"['apply', '--namespace=ml', '--filename=-'] {shown}"
    assert '"claimName": "ours"' in shown and '"PersistentVolumeClaim"' not in shown
    assert "--name takes" in launch("kubernetes.py", "--name=My_Run", code=2)

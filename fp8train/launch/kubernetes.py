"""Train as an Indexed Job, one pod for each node, in kubectl's current context.

example: fp8train launch kubernetes --name llama --image REGISTRY/fp8train --nodes 4 mesh=4x8

The run is runs/NAME on the shared volume. Pods that fail start again, and resume it.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
from typing import Any

from fp8train.launch.common import (
    KEY_FILES,
    NEEDS_GPUS,
    PORT,
    WORKSPACE,
    LaunchParser,
    count,
    place,
    require,
)

Resource = dict[str, Any]

ARRIVAL_SECONDS = 1800  # A pod may wait for a node, and then for the image.
USER = 1000  # the image's
FOLDERS = {"runs": f"{WORKSPACE}/runs", "data": f"{WORKSPACE}/data", "cache": "/cache"}
GKE_DRIVER = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}  # Elsewhere the folder is just absent.


def main(program: str, arguments: list[str]) -> int:
    options, overrides = read_arguments(program, arguments)
    items = [service(options), job(options, overrides)]
    items = items if options.claim else [volume(options), *items]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2)
    if options.dry_run:
        print(manifest)
        return 0
    require("kubectl")
    scope = [f"--namespace={options.namespace}"] if options.namespace else []
    command = ["kubectl", "apply", *scope, "--filename=-"]
    return subprocess.run(command, input=manifest, text=True).returncode


def read_arguments(program: str, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = LaunchParser(program, __doc__)
    add = parser.add_argument
    add("--name", default="fp8train", help="of the Job, the Service and the run folder")
    add("--namespace", help="default: kubectl's")
    add("--image", default="fp8train", help="as the cluster can pull it")
    add("--nodes", type=count, default=1, metavar="N", help="default: 1")
    add("--gpus", type=int, default=8, metavar="N", help="for each pod (default: 8)")
    add("--resource", action="append", default=[], metavar="NAME=AMOUNT", help="more for each pod")
    add("--rdma", action="store_true", help="run as root with IPC_LOCK, so that NCCL can use RDMA")
    add("--annotation", action="append", default=[], metavar="KEY=VALUE", help="of each pod")
    add("--claim", metavar="PVC", help="a ReadWriteMany volume of yours; by default one is made")
    add("--storage", default="1Ti", help="the size of that new volume (default: 1Ti)")
    add("--storage-class", metavar="NAME", help="and its class")
    add("--secret", metavar="NAME", help="one whose keys become variables, such as HF_TOKEN")
    add("--key-files", metavar="NAME", help=f"a Secret whose keys become files in {KEY_FILES}")
    add("--service-account", metavar="NAME", help="of the pods, for a role in the cloud")
    add("--restarts", type=count, default=10, metavar="N", help="after failures (default: 10)")
    options, overrides = parser.read(arguments)

    # A pod's host name is NAME-INDEX, and may have 63 characters.
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?", options.name):
        parser.error("--name takes up to 52 of a-z, 0-9 and -, and starts with a letter")
    if options.gpus < 0 or not all(re.fullmatch(r"[^=]+=[^=]+", r) for r in options.resource):
        parser.error("--gpus takes 0 or more, and --resource NAME=AMOUNT, such as memory=900Gi")
    if not all(re.match(r"[^=]+=", annotation) for annotation in options.annotation):
        parser.error("--annotation takes KEY=VALUE")
    return options, overrides


def resource(version: str, kind: str, name: str, spec: Resource) -> Resource:
    metadata = {"name": name, "labels": labels(name)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "fp8train", "app.kubernetes.io/instance": name}


def volume(options: argparse.Namespace) -> Resource:
    spec = {
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": options.storage}},
    }
    spec |= {"storageClassName": options.storage_class} if options.storage_class else {}
    return resource("v1", "PersistentVolumeClaim", options.name, spec)


def service(options: argparse.Namespace) -> Resource:
    """Describe a headless Service, which gives each pod a name so that all find process 0."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels(options.name),
        "ports": [{"name": "coordinator", "port": PORT}],
    }
    return resource("v1", "Service", options.name, spec)


def job(options: argparse.Namespace, overrides: list[str]) -> Resource:
    rules = [
        # An eviction, and the peers that saved and stopped with it, use up no restart.
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}},
        # Wrong input and divergence would only happen again.
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2, 3]}},
    ]
    metadata = {"labels": labels(options.name)}
    if options.annotation:
        metadata["annotations"] = dict(pair.split("=", 1) for pair in options.annotation)
    spec = {
        "completionMode": "Indexed",
        "completions": options.nodes,
        "parallelism": options.nodes,
        "backoffLimit": options.restarts * options.nodes,  # One failure ends every pod.
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",  # A pod that is still saving holds the run's lock.
        "template": {"metadata": metadata, "spec": pod(options, overrides)},
    }
    return resource("batch/v1", "Job", options.name, spec)


def pod(options: argparse.Namespace, overrides: list[str]) -> Resource:
    keys = {"name": "keys", "secret": {"secretName": options.key_files, "defaultMode": 0o440}}
    return {
        **({"serviceAccountName": options.service_account} if options.service_account else {}),
        "subdomain": options.name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 600,
        "automountServiceAccountToken": False,
        "securityContext": {
            # RDMA locks more memory than a pod's limit allows, and IPC_LOCK lifts it only for root.
            "runAsNonRoot": not options.rdma,
            "runAsUser": 0 if options.rdma else USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
        },
        **({} if options.claim else {"initContainers": [handover(options)]}),
        "containers": [container(options, overrides)],
        "volumes": [
            {
                "name": "shared",
                "persistentVolumeClaim": {"claimName": options.claim or options.name},
            },
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
            *([keys] if options.key_files else []),
        ],
    }


def handover(options: argparse.Namespace) -> Resource:
    """Describe the init container that gives the image's user the folders of a new volume.

    By default Kubernetes applies no `fsGroup` to one that is ReadWriteMany. Where root is squashed
    the folders cannot change hands, and are opened to all.
    """
    folders = " ".join(f"/shared/{name}" for name in FOLDERS)
    script = f"mkdir -p {folders} && (chown {USER}:{USER} {folders} || chmod a+rwx {folders})"
    return {
        "name": "own-the-volume",
        "image": options.image,
        "command": ["sh", "-c", script],
        "securityContext": {
            "runAsUser": 0,
            "runAsNonRoot": False,
            "allowPrivilegeEscalation": False,
        },
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }


def literal(text: str) -> str:
    """Escape a string, in which Kubernetes would expand $(NAME)."""
    return text.replace("$", "$$")


def container(options: argparse.Namespace, overrides: list[str]) -> Resource:
    name = options.name
    arguments = ["train", f"run_dir=runs/{name}", f"timeout.arrival={ARRIVAL_SECONDS}", *overrides]
    own = place(f"{name}-0.{name}:{PORT}", options.nodes, 0)
    *fixed, (index, _) = own.items()  # Kubernetes fills in the last, the pod's index.
    others = ((NEEDS_GPUS | GKE_DRIVER) if options.gpus else {}) | options.env
    capabilities = {"capabilities": {"add": ["IPC_LOCK"]}} if options.rdma else {}
    own_index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
    keys = {"name": "keys", "mountPath": KEY_FILES, "readOnly": True}
    limits = {"nvidia.com/gpu": str(options.gpus)} if options.gpus else {}
    return {
        "name": "train",
        "image": options.image,
        "args": list(map(literal, arguments)),
        "env": [
            *({"name": key, "value": value} for key, value in fixed),
            {"name": index, "valueFrom": {"fieldRef": own_index}},
            *({"name": key, "value": literal(x)} for key, x in others.items() if key not in own),
        ],
        "envFrom": [{"secretRef": {"name": options.secret}}] if options.secret else [],
        "resources": {"limits": limits | dict(pair.split("=") for pair in options.resource)},
        "securityContext": {"allowPrivilegeEscalation": False, **capabilities},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            *({"name": "shared", "subPath": sub, "mountPath": at} for sub, at in FOLDERS.items()),
            {"name": "memory", "mountPath": "/dev/shm"},  # NCCL needs more than the default 64 MB.
            *([keys] if options.key_files else []),
        ],
    }

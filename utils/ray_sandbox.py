"""A Ray cluster for tests and benchmarks, whose nodes are namespaces with no route out.

Ray's defaults contact cloud metadata and usage addresses. Every guard against that is set here.
Needs root, and `unshare`, `nsenter` and `ip`.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

_NAMESPACES = ["--net", "--pid", "--mount"]
_PORT = 6379


def unavailable() -> str | None:
    """Why no sandbox can be made here, or None if one can."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"network namespaces need {', '.join(missing)}"
    trial = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "ip", "link", "add", "hub", "type", "bridge"]
    result = subprocess.run(trial, capture_output=True, text=True)
    return f"network namespaces cannot be made: {result.stderr.strip()}" if result.returncode else None


class Node:
    """Its first process holds the namespaces. When that ends, so does everything in them."""

    def __init__(self, number: int, environment: dict[str, str]) -> None:
        self.number, self.ip, self.environment = number, f"10.77.0.{number + 1}", environment
        hold = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "--kill-child", "sh", "-c", "echo; read line"]
        self._holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout is not None
        self._holder.stdout.readline()
        self.first = psutil.Process(self._holder.pid).children()[0]
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *words: Any, cwd: Path | str = "/") -> list[str]:
        return ["nsenter", "--target", str(self.first.pid), *_NAMESPACES, "env", "-C", str(cwd), *map(str, words)]

    def run(self, *words: Any) -> None:
        subprocess.run(self.command(*words), env=self.environment, check=True, stdout=subprocess.DEVNULL)

    def processes(self) -> list[psutil.Process]:
        namespace = os.readlink(f"/proc/{self.first.pid}/ns/pid")

        def inside(process: psutil.Process) -> bool:
            try:
                return os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
            except OSError:
                return False

        return [process for process in psutil.process_iter() if inside(process)]

    def kill(self) -> None:
        self._holder.kill()
        self._holder.communicate()


class Cluster:
    def __init__(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="ray"))
        self._temp = self._scratch / "t"  # short, because sockets live under it
        self._temp.mkdir()
        (self._scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.environment |= {
            "HOME": str(self._scratch),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(self._temp),
        }
        self.nodes: list[Node] = []
        self._started: list[subprocess.Popen] = []

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *error: object) -> None:
        for node in self.nodes:
            node.kill()
        for process in self._started:
            process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def address(self) -> str:
        return f"{self.head.ip}:{_PORT}"

    def add_node(self, cpus: int, hidden: Path | None = None, environment: dict[str, str] | None = None) -> Node:
        """The first is the head. `hidden` is a folder that this node will see as empty."""
        node = Node(len(self.nodes), self.environment | (environment or {}))
        self.nodes.append(node)
        for folder in filter(None, (self._temp, hidden)):
            node.run("mount", "-t", "tmpfs", "tmpfs", folder)
        self._wire(node)
        role = (
            ["--head", f"--port={_PORT}", "--include-dashboard=false"]
            if node is self.head
            else ["--address", self.address]
        )
        options = [f"--node-ip-address={node.ip}", f"--num-cpus={cpus}", "--object-store-memory=200000000"]
        log = self._scratch / f"node{node.number}.log"
        with log.open("w") as output:
            command = node.command(Path(sys.executable).with_name("ray"), "start", "--block", *role, *options)
            self._started.append(subprocess.Popen(command, env=node.environment, stdout=output, stderr=output))
        while "Ray runtime started" not in log.read_text():
            if self._started[-1].poll() is not None:
                raise RuntimeError(log.read_text())
            time.sleep(0.2)
        return node

    def cut_off(self, node: Node) -> None:
        self.head.run("ip", "link", "set", f"to{node.number}", "down")

    def _wire(self, node: Node) -> None:
        if node is self.head:
            node.run("ip", "link", "add", "lan", "type", "bridge")
        else:
            port = f"to{node.number}"
            # Only the network namespace is entered, so that the node's process id still means something.
            in_head = ["nsenter", "--target", str(self.head.first.pid), "--net"]
            pair = ["ip", "link", "add", port, "type", "veth", "peer", "name", "lan", "netns", str(node.first.pid)]
            subprocess.run([*in_head, *pair], check=True)
            self.head.run("ip", "link", "set", port, "master", "lan", "up")
        # A fixed hardware address, or the bridge would take another whenever a node comes or goes.
        node.run("ip", "link", "set", "lan", "address", f"02:00:00:00:00:{node.number + 1:02x}", "up")
        node.run("ip", "address", "add", f"{node.ip}/24", "dev", "lan")

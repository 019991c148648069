"""A real Ray cluster of several nodes on this machine, with token authentication on.

As root, each node is a machine of its own: its own network, processes, host name and temporary folder, joined to the
head by veth, with no route out. The namespaces have no names and end with their first process, which ends with the
test. Otherwise the nodes are plain processes on loopback.
"""

import functools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE = 400
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_BOOT = 'mount --bind "$1" "$2" && mount --bind "$1/hosts" /etc/hosts && hostname "$3" && echo up && cat; exit'
_GET = """
import os, sys, urllib.request as r
asked = r.Request(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]})
print(r.build_opener(r.ProxyHandler({})).open(asked, timeout=60).read().decode())
"""
# `ray start` looks up the route to a public address even when it is told its own, and loopback nodes have such a route.
_RAY_ON_LOOPBACK = """
import sys, ray._private.services as services, ray.scripts.scripts as scripts
own = sys.argv.pop(1)
services.ray_constants.ENABLE_RAY_CLUSTER, services.node_ip_address_from_perspective = True, lambda *_: own
scripts.main()
"""


@functools.cache
def isolated():
    if os.geteuid() or not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    return not subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True).returncode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, what, seconds=PATIENCE):
    """`what` may be a function, to describe the state of things at the time of failure."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what() if callable(what) else what}"
        time.sleep(0.5)
    return found


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Command:
    """A process that the test started, and what it prints."""

    def __init__(self, arguments, env, cwd=None, wrapped=False):
        self._log, self._wrapped = tempfile.NamedTemporaryFile(prefix="lb-log-"), wrapped  # noqa: SIM115
        self._popen = subprocess.Popen(
            list(map(str, arguments)), env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log
        )
        self._process = psutil.Process(self._popen.pid)

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def is_running(self):
        return self._popen.poll() is None

    def wait(self):
        wait_until(lambda: not self.is_running(), lambda: f"{self._popen.args}, which says:\n{self.output}")
        return self._popen.returncode

    def until(self, condition, what):
        def met():
            running, found = self.is_running(), condition()
            assert found or running, f"{self._popen.args} ended before {what}:\n{self.output}"
            return found

        return wait_until(met, lambda: f"{what}:\n{self.output}")

    def family(self):
        with suppress(psutil.Error):
            return living([self._process, *self._process.children(recursive=True)])
        return []

    def signal(self, number):
        (self._process.children()[0] if self._wrapped else self._process).send_signal(number)

    def kill_family(self):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self._popen.wait()


class Node:
    def __init__(self, cluster, number):
        self.name, self.ip = f"node{number}", f"10.77.0.{number}" if isolated() else f"127.0.0.{number + 1}"
        self.alive, self._commands, self._machine = True, [], None
        self.temp = cluster.local / self.name
        self.env = {**cluster.env, "TMPDIR": str(self.temp), "RAY_TMPDIR": str(self.temp), "NODE": self.name}
        if not isolated():
            self.temp.mkdir()
            return
        disk = cluster.local.with_name(self.name)
        (disk / self.name).mkdir(parents=True)
        # As on Debian and Ubuntu, a machine's own name leads to loopback.
        others = "".join(f"10.77.0.{n} host{n}\n::ffff:10.77.0.{n} host{n}\n" for n in range(1, 20))
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n{others}")
        self._machine = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", _BOOT, "boot", disk, cluster.local, self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self._machine.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(self._machine.pid).children()
        del self.env["GLOO_SOCKET_IFNAME"], self.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        if cluster.nodes:
            cable = f"link add {self.name} type veth peer name eth0 netns {self._init.pid}"
            cluster.head._ip(cable, f"link set {self.name} master eth0 up")
        else:  # A bridge would otherwise change its address whenever a node joins or dies.
            self._ip("link add eth0 address 02:00:00:00:00:01 type bridge")
        self._ip("link set lo up", f"addr add {self.ip}/24 dev eth0", "link set eth0 up")

    def _ip(self, *lines):
        command = ["nsenter", "-t", str(self._init.pid), "-n", "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)

    def start(self, *arguments, cwd="/", **env):
        enter = ["nsenter", "-t", self._init.pid, "-n", "-m", "-u", "-p", "env", "-C", cwd] if self._machine else []
        self._commands.append(Command([*enter, *arguments], self.env | env, cwd, wrapped=bool(enter)))
        return self._commands[-1]

    def processes(self):
        started = [process for command in self._commands for process in command.family()]
        return living([*started, *(self._init.children(recursive=True) if self._machine else ())])

    def kill(self):
        """As in a power cut: the network goes first, so that no peer is told."""
        if not self.alive:
            return
        self.alive = False
        if self._machine:
            self._ip("link set eth0 down")
            self._init.send_signal(signal.SIGKILL)
        for command in self._commands:
            command.kill_family()
        if self._machine:
            self._machine.communicate()


class Cluster:
    def __init__(self):
        # Short, as Ray's sockets lie inside it.
        self._folder = Path(tempfile.mkdtemp(prefix="lb", dir="/tmp"))
        self.local, self.nodes = self._folder / "l", []  # `local` is each node's own disk, where isolated
        self.local.mkdir()
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "3000",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(PATIENCE),
            "RAY_agent_register_timeout_ms": str(PATIENCE * 1000),
            "RAY_worker_register_timeout_seconds": str(PATIENCE),
            "RAY_worker_niceness": "0",  # On a small machine, the idle dashboard would otherwise come first.
            "no_proxy": "*",
        }
        assert Path(self.env["HOME"], "ray_bootstrap_config.yaml").exists(), "Ray would ask which cloud it is on"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def head(self):
        return self.nodes[0]

    def add_node(self, *options, cpus=1, gpus=0, **env):
        node = Node(self, len(self.nodes) + 1)
        if self.nodes:
            role = [f"--address={self.address}", "--dashboard-agent-listen-port=0"]
        else:
            port, dashboard = 6379 if isolated() else free_port(), free_port()
            self.address, self.dashboard = f"{node.ip}:{port}", f"http://127.0.0.1:{dashboard}"
            role = ["--head", f"--port={port}", "--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard}"]
            role += [f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}"]
        self.nodes.append(node)
        ray = node.start(
            *(["ray"] if isolated() else [sys.executable, "-c", _RAY_ON_LOOPBACK, node.ip]),
            *("start", "--block", "--disable-usage-stats", *role, *options),
            *(f"--node-ip-address={node.ip}", f"--temp-dir={node.temp}/ray", "--object-store-memory=100000000"),
            *(f"--num-cpus={cpus}", f"--num-gpus={gpus}", "--min-worker-port=0", "--max-worker-port=0"),
            PYTHONUNBUFFERED="1",
            **env,
        )
        ray.until(lambda: "block forever" in ray.output, "Ray had started")
        return node

    def ask(self, path):
        """The dashboard's answer."""
        asking = self.head.start(sys.executable, "-S", "-c", _GET, self.dashboard + path)
        assert asking.wait() == 0, asking.output
        return json.loads(asking.output)

    def submit(self, name, folder, *command, options=()):
        """`ray job submit` as a user types it, which follows the job's log to its end."""
        submit = ["ray", "job", "submit", f"--address={self.dashboard}", f"--submission-id={name}", *options]
        return self.head.start(*submit, "--working-dir", ".", "--", *command, cwd=folder)

    def job(self, name):
        return self.ask(f"/api/jobs/{name}")

    def job_log(self, name):
        return self.ask(f"/api/jobs/{name}/logs")["logs"]

    def leaks(self):
        def listed(kind):
            return self.ask(f"/api/v0/{kind}?limit=1000")["data"]["result"]["result"]

        found = [f"actor {actor['class_name']}" for actor in listed("actors") if actor["state"] != "DEAD"]
        found += [f"{group['state']} placement group" for group in listed("placement_groups")]
        for process in (process for node in self.nodes if node.alive for process in node.processes()):
            with suppress(psutil.Error):
                words = [word for word in process.cmdline() if word][:4]
                working = words and words[0].startswith("ray::") and not words[0].startswith(_RAYS_OWN)
                if working or any(Path(word).name.startswith("latebloom") for word in words):
                    found.append(f"process {' '.join(words)}")
        return [leak for leak in found if not leak.startswith("REMOVED")]

    def assert_no_leaks(self):
        wait_until(lambda: not self.leaks(), lambda: f"these to go: {self.leaks()}", 90)


_RAYS_OWN = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")

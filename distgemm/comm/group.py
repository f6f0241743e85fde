"""This module defines `Group`, the communicator that every collective and fused operation takes."""

import sys
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import count
from types import TracebackType
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distgemm.comm.algorithm import PATHS, AlgorithmChoice, SelectionContext, select_algorithm
from distgemm.comm.bootstrap.peer_setup import GroupSetup, setup_peer_memory
from distgemm.comm.bootstrap.process_group import init_process_group, resolve_device
from distgemm.comm.health.watchdog import get_watchdog
from distgemm.comm.signature import summarize_error
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.transport_set import TransportSet
from distgemm.gemm.invariance import is_batch_invariant
from distgemm.hardware import DeviceTopology

MAX_TIMEOUT_S = 1e9


class Group(TransportSet):
    """A group is a set of ranks that communicate with one another.

    All its ranks must create it, and then call the same operations in the same order. As a context manager, it is
    closed on exit, or tells its peers about the exception.

    Args:
        ranks: a process group that contains this rank, or a 1-D DeviceMesh.
        device: this rank's device. By default it is the mesh's device type, else CUDA if the process group has NCCL.
        timeout: how long to wait for a peer, in seconds.
        path: "auto", "peer" (never NCCL), or an algorithm to use wherever it applies: "packets", "bulk", "two_shot",
            "switch" or "nccl". It can be changed later.
        arena_bytes: the size of each rank's symmetric-memory workspace, which must be the same on all ranks. The
            default is 512 MiB on GPUs. A message that does not fit is sent in several rounds.
        reserved_sms: the number of SMs that the fused GEMMs leave to other streams.

    Attributes:
        rank: this rank's index in the group.
        size: the number of ranks.
        device: this rank's device.
        no_peers: why the group has no peer memory and uses torch.distributed for everything, or None.
        no_peers_code: the same as a `NoPeerMemory` member, or None.

    Raises:
        ValueError: an argument is invalid, or `arena_bytes` differs between ranks.
        CommError: a rank does not create the group within `timeout`.
    """

    by_handle: WeakValueDictionary[int, "Group"] = WeakValueDictionary()  # a compiled graph holds only the handle
    _handles = count()

    def __init__(
        self,
        ranks: dist.ProcessGroup | DeviceMesh,
        *,
        device: torch.device | str | None = None,
        timeout: float = 600.0,
        path: str = "auto",
        arena_bytes: int | None = None,
        reserved_sms: int = 0,
    ) -> None:
        mesh = None
        if isinstance(ranks, DeviceMesh):
            if ranks.ndim != 1:
                raise ValueError(
                    f"Group: ranks must be a 1-D mesh, but has shape {list(ranks.shape)}: "
                    "pass one dimension of it, such as mesh['tp']"
                )
            mesh = ranks
            process_group = mesh.get_group()
            device = device or mesh.device_type
        elif isinstance(ranks, dist.ProcessGroup):
            process_group = ranks
        else:
            raise ValueError(f"Group: ranks={ranks!r} must be a process group that contains this rank, or a 1-D mesh")
        _check_timeout(timeout)
        _check_path(path)
        device = resolve_device(process_group, device or None, timeout)
        self._initialize(setup_peer_memory(process_group, device, timeout, arena_bytes, reserved_sms), path, mesh)

    @classmethod
    def from_transport(
        cls, transport: PeerMemoryTransport, topology: DeviceTopology, mode: str, *, supports_nvls: bool = False
    ) -> "Group":
        """Create a group that has peer memory but no process group, for ranks that share a process."""
        setup = GroupSetup(
            rank=transport.rank,
            world_size=transport.workspace.world_size,
            device=transport.device,
            topology=topology,
            mode=mode,
            peer_transport=transport,
            status_table=transport.status_table,
            supports_nvls=supports_nvls,
        )
        group = cls.__new__(cls)
        group._initialize(setup, path="auto", mesh=None)
        return group

    def _initialize(self, setup: GroupSetup, path: str, mesh: DeviceMesh | None) -> None:
        super().__init__(
            device=setup.device,
            peer_transport=setup.peer_transport,
            process_group_transport=setup.process_group_transport,
            status_table=setup.status_table,
        )
        self.rank = setup.rank
        self.size = setup.world_size
        self.topology = setup.topology
        self.mode = setup.mode
        self.no_peers = setup.no_peers
        self.no_peers_code = setup.no_peers_code
        self.supports_nvls = setup.supports_nvls
        self.no_multicast = setup.no_multicast
        self.path = path
        self._mesh = mesh
        self.handle = next(Group._handles)
        Group.by_handle[self.handle] = self
        get_watchdog().add(self)

    @property
    def path(self) -> str:
        """The algorithm that the group prefers. All ranks must set the same one."""
        return self._path

    @path.setter
    def path(self, path: str) -> None:
        _check_path(path)
        self._path = path

    @contextmanager
    def using(self, path: str) -> Iterator[None]:
        """Set `path` for the duration of a `with` block.

        Raises:
            ValueError: `path` is unknown.
        """
        previous_path = self.path
        self.path = path
        try:
            yield
        finally:
            self.path = previous_path

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The torch process group. It is None for ranks that share a process, and once the group is closed."""
        return self.process_group_transport.process_group if self.process_group_transport else None

    @property
    def mesh(self) -> DeviceMesh | None:
        """The mesh over which this group's parameters are sharded. It is None for ranks that share a process."""
        if self._mesh is None and self.process_group is not None:
            self._mesh = DeviceMesh.from_group(self.process_group, self.device.type)
        return self._mesh

    def explain(self, collective: str, nbytes: int, unsupported: tuple[str, ...] = ()) -> AlgorithmChoice:
        """Return the algorithm that a collective would use, and the reason for it.

        Args:
            collective: its name, such as "all_reduce".
            nbytes: the size of the full tensor: the output of an all-gather, or the input of any other collective.
            unsupported: the algorithms to rule out.

        Raises:
            RuntimeError: the group is closed.
        """
        if self.peer_transport is None and self.process_group_transport is None:
            raise RuntimeError("this group is closed")
        context = SelectionContext(
            topology=self.topology,
            world_size=self.size,
            path=self._path,
            no_peers=self.no_peers,
            has_process_group=self.process_group_transport is not None,
            supports_nvls=self.supports_nvls,
            batch_invariant=is_batch_invariant(),
        )
        return select_algorithm(context, collective, nbytes, unsupported)

    def synchronize(self) -> None:
        """Wait for the current stream.

        Raises:
            CommError: a peer failed or timed out, or the ranks called different collectives.
        """
        try:
            # When two processes on one GPU trap, the driver tells only one. So this wait also polls the error word.
            while self.device.type == "cuda" and not torch.cuda.current_stream(self.device).query():
                if self.get_error():
                    break
                time.sleep(0)
        finally:
            if error := self.get_error():
                raise error

    def set_timeout(self, timeout: float) -> None:
        """Set how long this rank waits for a peer, in seconds.

        Raises:
            ValueError: `timeout` is not positive, or exceeds 1e9.
        """
        _check_timeout(timeout)
        for transport in self.transports:
            transport.set_timeout(timeout)

    def reject_call(self, error: Exception, peers: Container[int]) -> None:
        """Tell `peers` that this rank has rejected the arguments of a call that it shares with them."""
        if self.status_table is None:
            return
        # The peers will stop waiting for this rank, so its earlier operations must end first.
        if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self.synchronize()
        with get_watchdog().lock:
            failure = self._make_failure(f"rejected its arguments: {summarize_error(error)}")
            self.status_table.record_rejected_call(failure, peers)
            get_watchdog().poll_group(self)

    def close(self) -> None:
        """Wait for this rank's operations, then free its workspace. No peer writes to it after they have ended.

        Raises:
            CommError: an operation failed, and no earlier call has raised its error.
        """
        self.drain("closed the group")
        get_watchdog().remove(self)
        self.peer_transport = None
        self.process_group_transport = None
        self.status_table = None

    def __del__(self) -> None:
        """Drain the group under the watchdog, since freeing symmetric memory waits for the GPU without a timeout."""
        has_symmetric_memory = self.peer_transport and self.process_group_transport and self.device.type == "cuda"
        if has_symmetric_memory and not sys.is_finalizing():
            get_watchdog().finalize_group(self, "dropped the group")

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.abandon(error)

    def __deepcopy__(self, memo: dict[int, object]) -> "Group":
        return self  # so that a copy of a model shares its group

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device={self.device}, mode={self.mode})"


def init(timeout: float = 600.0, *, path: str = "auto", arena_bytes: int | None = None, reserved_sms: int = 0) -> Group:
    """Return the group of all the ranks that python, torchrun, mpirun or srun started.

    It selects this rank's GPU and creates torch's default process group, unless that exists.

    Args:
        timeout: how long to wait for a peer, in seconds.
        path: "auto", "peer" (never NCCL), or an algorithm to use wherever it applies. See `Group`.
        arena_bytes: the size of each rank's symmetric-memory workspace.
        reserved_sms: the number of SMs that the fused GEMMs leave to other streams.

    Raises:
        ValueError: an argument is invalid.
        RuntimeError: the launcher's environment variables are malformed or incomplete.
        CommError: a rank does not start within `timeout`.
    """
    _check_timeout(timeout)
    device = init_process_group(timeout)
    assert dist.group.WORLD is not None
    return Group(
        dist.group.WORLD, device=device, timeout=timeout, path=path, arena_bytes=arena_bytes, reserved_sms=reserved_sms
    )


def _check_timeout(timeout: float) -> None:
    if not 0 < timeout <= MAX_TIMEOUT_S:
        raise ValueError(f"timeout must be a positive number of seconds, up to 1e9; got timeout={timeout}")


def _check_path(path: str) -> None:
    if path not in PATHS:
        raise ValueError(f"unknown path {path!r}: use one of {', '.join(PATHS)}")

"""The fused GPU step. A plan is copied to the device once; then a step is one replay of a CUDA graph."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator
from types import MappingProxyType

import torch
from torch import Tensor

from ...kernels.gpu.adam import Progress
from ...kernels.gpu.copies import select
from ...kernels.gpu.fusion import Launch, compile_together
from ...kernels.gpu.loss_terms import Examples
from ...kernels.gpu.losses import add_loss
from ...kernels.gpu.negatives import Pool, draw_negatives
from ...kernels.gpu.pack import Source, Tokens, pack
from ...kernels.gpu.tiles import Choice
from ...kernels.gpu.workspace import Workspace
from ..backend import fall_back
from ..step import Plan, Stepper, until_nan
from .adam import TritonAdam
from .calls import flat_pool, loss_of
from .network import Pass
from .schedule import Fields, Schedule, plan_fields

ACTIVATION_TYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
# A replay and a plain step differ by the order of atomic additions alone.
_REPLAY_TOLERANCE = 1e-3
# Training starts with plans of a few steps. Room for longer ones spares each a new bucket, tuning and graph.
_SPARE_STEPS, _SPARE_SEQUENCES = 4096, 1 << 20

Launcher = Callable[[], None]


@contextlib.contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note(
            "On a GPU, a lower --batch-size or --negatives, or --precision bf16, needs less memory."
        )
        raise


def bucket(count: int) -> int:
    """The least of 2^n and 1.5 * 2^n that holds `count`."""
    step = 1 << max(0, (count - 1).bit_length() - 2)
    return max(1, count + -count % step)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Freeing an old graph, as the garbage collector might, spoils a capture that is under way."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def capture(launches: Launcher, device: torch.device) -> Launcher:
    """What replays `launches` as a CUDA graph. They have run before, so nothing is left to compile."""
    if device.type != "cuda":
        return launches
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with _uncollected(), torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    return graph.replay


class TritonStepper(Stepper):
    """Keeps one bucket, that of the largest step so far: programs past a step's real tokens leave at once."""

    adam: TritonAdam
    graphs = False  # whether steps are captured and replayed
    lenient = False  # whether a graph that fails only warns
    tiles: Choice = MappingProxyType({})
    tuner: Callable[["Bucket"], Choice] | None = None  # which chooses `tiles` anew for each bucket
    _bucket: "Bucket | None" = None
    _sources: tuple[Tensor, ...] = ()

    def run(self, plan: Plan) -> list[float]:
        with memory_advice(), torch.no_grad():
            steps = self.prepare(plan)
            if not steps:
                return []
            try:
                alone = self.settings.team is None
                return until_nan(self._alone(steps) if alone else self._in_team(plan, steps))
            finally:
                self.adam.write_weights()

    @property
    def bucket(self) -> "Bucket":
        assert self._bucket is not None
        return self._bucket

    def prepare(self, plan: Plan) -> int:
        """Puts the plan and the weights where the kernels look for them. Gives the number of steps."""
        shares = self.shares(plan)[: len(plan.rates)]
        if not shares:
            return 0
        columns = [plan.columns[name] for name, _ in self.config.columns]
        self._upload((plan.windows.values, plan.seen.values, *columns))
        held = (0, 0, 0) if self._bucket is None else self._bucket.room
        sequences = max(held[1], min(plan.batch_size, plan.windows.size))
        fields = plan_fields(plan, shares, sequences, self.config, self.settings)
        tokens = min(bucket(int(fields["count"].max())), sequences * self.config.max_len)
        steps = max(held[0], bucket(len(shares)), min(_SPARE_STEPS, _SPARE_SEQUENCES // sequences))
        room = (steps, sequences, max(held[2], tokens))
        if room != held:
            self._bucket = None  # frees it first
            self._bucket = Bucket(self, fields, *room)
        self.bucket.schedule.upload(fields)
        self.adam.read_weights()
        if room != held and self.tuner is not None:
            self.bucket.use(self.tuner(self.bucket))
        if room != held and self.graphs:
            self._adopt_graph(min(2, len(shares)))
        self.bucket.progress.restart()
        return len(shares)

    def _upload(self, sources: tuple[Tensor, ...]) -> None:
        """An epoch's reordered events go where the last one's were, which keeps the tiles and the graph."""
        if [*map(len, sources)] != [*map(len, self._sources)]:
            self._bucket = None
            self.values = [each.to(self.device, copy=True).contiguous() for each in sources]
        else:
            for own, new, old in zip(self.values, sources, self._sources, strict=True):
                if (new.device, new.data_ptr()) != (old.device, old.data_ptr()):
                    own.copy_(new)
        self._sources = sources  # kept, so that nothing else can come to have their addresses

    def _alone(self, steps: int) -> list[float]:
        for _ in range(steps):
            self.bucket.step()
        records = self.bucket.progress.records[:steps].tolist()
        return [loss if applied else math.nan for loss, _, applied in records]

    def _in_team(self, plan: Plan, steps: int) -> Iterator[float]:
        """The exchange needs the host, so only the gradient is a graph."""
        bucket, team = self.bucket, self.settings.team
        assert team is not None
        for index in range(steps):
            bucket.progress.cursor.fill_(index)
            bucket.step()
            gradients = team.add_up(self.adam.take_gradients(bucket.schedule.now["scalars"], bucket.touched))
            applied = self.adam.apply_to_padded(gradients, plan.rates[index], plan.first_step + index)
            yield gradients.loss if applied else math.nan

    def _adopt_graph(self, steps: int) -> None:
        """Replays only once a graph has given the same losses and gradient norms as plain launches."""
        bucket = self.bucket
        expected = bucket.dry_run(bucket.launch, steps)
        try:
            replay = capture(bucket.launch, self.device)
            found = bucket.dry_run(replay, steps)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            fault = f"capture failed ({str(error).strip().partition(chr(10))[0]})"
        else:
            if torch.allclose(found, expected, rtol=_REPLAY_TOLERANCE, atol=0, equal_nan=True):
                bucket.replay = replay
                return
            fault = f"its losses and gradient norms are {found.tolist()}, not {expected.tolist()}"
        fall_back(
            self.lenient, "triton", f"the step as a CUDA graph: {fault}", "launching kernels one by one"
        )
        self.graphs = False
        bucket.use(bucket.space.tiles)


class Bucket:
    """The buffers and launches of any step of up to so many sequences and tokens."""

    def __init__(
        self, stepper: TritonStepper, fields: Fields, steps: int, sequences: int, tokens: int
    ) -> None:
        self.room = (steps, sequences, tokens)
        self.config, self.objective, self.adam = stepper.config, stepper.objective, stepper.adam
        self.updates, self.log_q = stepper.settings.team is None, stepper.log_q
        self.values, seen, *self.columns = stepper.values
        self.schedule = Schedule(fields, steps, stepper.device)
        self.progress = Progress.of(steps, stepper.device)
        self.replay: Launcher | None = None
        now, precision = self.schedule.now, stepper.settings.precision
        self.seen = (seen, now["seen_starts"], now["seen_ends"]) if "seen_starts" in now else None
        self.pool = None if stepper.pool is None else flat_pool(stepper.pool)
        if "pool_starts" in now:
            self.pool = Pool(self.values, now["pool_starts"], now["pool_offsets"])

        # Inputs, targets and negatives lie end to end: together they are the table rows that a step touches.
        drawn = self.objective.loss != "softmax"
        shape = (self.objective.negative_rows(tokens, sequences) * drawn, self.objective.negatives)
        stride = tokens + -tokens % 4
        ids = torch.zeros(2 * stride + math.prod(shape), dtype=torch.int32, device=stepper.device)
        self.items, self.targets = ids[:tokens], ids[stride : stride + tokens]
        self.negatives = ids[2 * stride :].view(shape) if drawn else None
        self.touched = ids if drawn else None

        like = torch.empty(0, dtype=ACTIVATION_TYPES[precision], device=stepper.device)
        self.space = Workspace(like, tokens, self.config.dim, now["count"], now["key"], precision == "tf32")
        self.space.reserve(self._describe)
        self.use(stepper.tiles)

    def use(self, tiles: Choice) -> None:
        """Makes `launch` one step with these tiles, and clears whatever faulty launches may have left."""
        launches = self.space.record(self._describe, tiles)
        if self.space.device.type == "cuda":
            compile_together(launches)
        self.launches = launches if self.updates else launches[: self._gradient_launches]
        self.launch = functools.partial(_start, self.launches)
        self._finish = functools.partial(_start, launches[len(self.launches) :])
        for sums in (self.adam.state.d_dense, self.adam.state.d_tables):
            sums.zero_()

    def step(self) -> None:
        (self.replay or self.launch)()

    def dry_run(self, launches: Launcher, steps: int) -> Tensor:
        """Each step's loss and gradient norm. Weights and moments stay as they are."""
        self.progress.restart(halted=True)
        for _ in range(steps):
            launches()
            self._finish()
        return self.progress.records[:steps, :2].cpu().clone()

    def _describe(self) -> None:
        """Gradients are of the summed loss, and the update divides them, so float16 needs no loss scale."""
        space, config, objective, now = self.space, self.config, self.objective, self.schedule.now
        select(space, self.schedule.table, self.progress.cursor, self.schedule.row)
        network = Pass(space, config, self.adam)
        space.close()

        tokens, columns = self._pack()
        if objective.sharing != "position":
            self._draw()
        still_seen = self.seen if self.negatives is None or objective.sharing == "batch" else None
        examples = Examples(now["offsets"], self.targets, self.negatives, still_seen, self.log_q)
        kind = loss_of(objective, config.items, config.scores == "cosine")
        table, d_table = self.adam.padded.items.scored, self.adam.sums.items.scored

        def loss(hidden: Tensor) -> Tensor:
            if not config.blocks:  # then no attention has ended the launch that packs and draws
                space.close()
            if objective.sharing == "position":  # these need the packed tokens
                self._draw()
            return add_loss(space, hidden, table, examples, kind, now["scalars"], d_table)

        network.add_gradients(tokens, columns, now["offsets"], loss)
        self.adam.kernels.claim(space, self.touched)
        space.close()
        self._gradient_launches = len(space.launches)
        self.adam.update(space, now["scalars"], self.progress, self.touched)

    def _pack(self) -> tuple[Tokens, list[Tensor]]:
        """The tokens, and their indices into each small table."""
        space, config, now = self.space, self.config, self.schedule.now
        positions, space.row_ids = (space.new(space.tokens, dtype=torch.int32) for _ in range(2))
        key_bias = None if config.padding == "masked" else space.new(space.tokens, dtype=torch.float32)
        tokens = Tokens(self.items, positions, space.row_ids, key_bias, self.targets)
        source = Source(self.values, now["ends"], now["lengths"], now["offsets"], now["first_row"])
        form = (config.max_len, config.position_order, config.first_position)
        columns = [] if config.positions == "none" else [positions]
        for values in self.columns:  # packed like the items, which then overwrite the other results
            columns.append(space.new(space.tokens, dtype=torch.int32))
            pack(space, source._replace(values=values), tokens._replace(items=columns[-1]), *form)
        pack(space, source, tokens, *form)
        return tokens, columns

    def _draw(self) -> None:
        now = self.schedule.now
        if self.negatives is not None:
            draw_negatives(
                self.space, self.negatives, now["offsets"], now["first_row"], self.seen, self.pool,
                sharing=self.objective.sharing, items=self.config.items,
            )  # fmt: skip


def _start(launches: list[Launch]) -> None:
    for launch in launches:
        launch.start()

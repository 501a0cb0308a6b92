"""One run of `jax-aiter train`: check everything, then train, report and save."""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from tqdm import tqdm

from jax_aiter import target
from jax_aiter.cli import output
from jax_aiter.recipe import InputError, checkpoint, memory, model, plain, text, training
from jax_aiter.recipe.llama import Config, Params, param_shapes, parameter_count
from jax_aiter.recipe.parallel import Parallel, make_mesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jax_aiter.recipe.resume import Checkpoints

_SAMPLE_BYTES = 400
_SAMPLE_CONTEXT = 128


def _read_corpus(arguments: argparse.Namespace, source: checkpoint.Checkpoint) -> text.Corpus:
    name = arguments.text or "the built-in text"
    whole = text.read_text(arguments.text) if arguments.text else text.builtin_text()
    corpus = text.pack(source.tokenizer(), text.documents(whole) if arguments.pack else [whole])
    tokens = corpus.tokens
    if len(tokens) <= arguments.seq_len:
        raise InputError(
            f"{name} is too short: it has {len(tokens)} tokens, "
            f"and --seq-len {arguments.seq_len} needs {arguments.seq_len + 1}"
        )
    if np.diff(corpus.boundaries, prepend=0, append=len(tokens)).max() < 2:
        raise InputError(f"no document in {name} has a second token to predict; try --no-pack")
    if tokens.max() >= source.config.vocab_size:
        raise InputError(
            f"the tokenizer gave id {tokens.max()}, beyond the model's {source.config.vocab_size}"
        )
    return corpus


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in parts)).hexdigest()[:16]


def _identity(arguments: argparse.Namespace, config: Config, corpus: text.Corpus) -> dict[str, Any]:
    """What decides the model's shape and the batches."""
    return {
        **dataclasses.asdict(config),
        "text": _digest(*(array.astype("<i8").tobytes() for array in corpus)),
        **{name: getattr(arguments, name) for name in ("batch", "seq_len", "seed")},
    }


def _check_agreement(arguments: argparse.Namespace, identity: dict[str, Any]) -> None:
    """Processes with different texts would train without complaint, each on its own rows."""
    names = ("steps", "lr", "remat", "kernels", "precision", "checkpoint_every")
    options = {name: getattr(arguments, name) for name in names}
    options |= {"mesh": sorted(arguments.mesh.items()), **identity}
    options |= {name: bool(getattr(arguments, name)) for name in ("save", "resume")}
    own = np.array([int(_digest(repr(x).encode())[:8], 16) for x in options.values()], np.uint32)
    differs = (multihost_utils.process_allgather(own) != own).any(axis=0)
    if differs.any():
        raise InputError(
            f"the processes differ in {', '.join(itertools.compress(options, differs))}"
        )


def _initial_state(
    arguments: argparse.Namespace,
    source: checkpoint.Checkpoint,
    optimizer: optax.GradientTransformation,
    parallel: Parallel,
    shardings: training.State,
) -> training.State:
    key = jax.random.key(arguments.seed)
    params = parallel.arranged(source.params(key, shardings.params if parallel.mesh else None))
    moments = jax.jit(optimizer.init, out_shardings=shardings.optimizer)(params)
    return training.State(params, moments)


def _fit(
    arguments: argparse.Namespace,
    step: training.Step,
    state: training.State,
    batches: Iterator[text.Batch],
    losses: list[float],
    checkpoints: "Checkpoints | None",
) -> tuple[Params, float]:
    """The weights and the tokens a second. Adds to `losses`, until one is not finite."""

    def is_sound(_: object = None) -> bool:
        return not losses or math.isfinite(losses[-1])

    times = [time.perf_counter()]
    batches = itertools.takewhile(is_sound, batches)
    stretch = arguments.checkpoint_every if checkpoints else arguments.steps
    with tqdm(
        initial=len(losses),
        total=arguments.steps,
        unit="step",
        # A log file gets a line now and then, in place of ten a second.
        mininterval=0.1 if sys.stderr.isatty() else 10,
        disable=jax.process_index() > 0,
    ) as bar:

        def on_loss(loss: float) -> None:
            times.append(time.perf_counter())
            losses.append(loss)
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update()

        while len(losses) < arguments.steps and is_sound():
            count = min(stretch - len(losses) % stretch, arguments.steps - len(losses))
            state = training.train(step, state, itertools.islice(batches, count), on_loss)
            if checkpoints and is_sound() and training.is_finite(state):
                checkpoints.save(state, losses)
    # The first two steps load kernels and overlap each other's reports.
    times = times[2:] if len(times) > 3 else times
    steps_per_second = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else math.nan
    return state.params, steps_per_second * arguments.batch * arguments.seq_len


def _reads_bytes(config: Config) -> bool:
    """Each token of a sample costs a whole forward pass, so only such a model gets one."""
    return config.vocab_size == 256


def _sample(
    arguments: argparse.Namespace,
    source: checkpoint.Checkpoint,
    logits: training.Model,
    params: Params,
    tokens: text.Tokens,
) -> str:
    prompt = tokens[: min(arguments.seq_len, _SAMPLE_CONTEXT)]
    drawn = training.sample(logits, jax.device_put(params), prompt, jax.random.key(arguments.seed))
    return source.tokenizer().decode(itertools.islice(drawn, _SAMPLE_BYTES))


def _draw(figure: "Figure", losses: list[float], title: str) -> None:
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, marker=".", markersize=2, linewidth=0.8)
    axes.set(xlabel="step", ylabel="loss (nats a token)", title=title)
    axes.grid(alpha=0.3)


def _models(
    arguments: argparse.Namespace, parallel: Parallel
) -> tuple[training.Model, training.Model | training.FusedLoss]:
    """The model on one device, to sample from, and on the mesh, to train."""
    config = parallel.config
    options = {
        "rotary": config.rotary(arguments.seq_len),
        "config": config,
        "remat": arguments.remat,
    }
    if arguments.kernels == "xla":
        logits = functools.partial(plain.logits, **options)
        return logits, parallel.model(logits)
    options["precision"] = arguments.precision
    loss = functools.partial(model.loss, **options)
    return functools.partial(model.logits, **options), parallel.fused_loss(loss)


def _compile(
    arguments: argparse.Namespace,
    step: jax.stages.Wrapped,
    state: training.State,
    corpus: text.Corpus,
    parallel: Parallel,
) -> tuple[jax.stages.Compiled, list[str]]:
    """The step for these shapes, and the names of the kernels in it."""
    windows = jax.ShapeDtypeStruct((arguments.batch, arguments.seq_len + 1), np.int32)
    batch = jax.tree.map(lambda _: windows, next(text.batches(corpus, 1, 1, seed=0)))
    with target.record() as choices:
        compiled = step.lower(state, parallel.abstract(batch)).compile()
    kernels = {choice.kernel for choice in choices}
    if arguments.kernels == "xla":
        kernels |= {"xla", plain.attention_backend(parallel.config.head_dim)}
    return compiled, sorted(kernels)


def _save(folder: Path, source: checkpoint.Checkpoint, params: Params) -> str | None:
    """Returns what went wrong, if anything, so that the run's results are still reported."""
    try:
        try:
            checkpoint.save(source, params, folder)
        except InputError as error:
            # Someone put a file there during the run. Both it and the model are kept.
            spare = Path(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=folder.parent))
            checkpoint.save(source, params, spare)
            return f"{error}; saved to {spare} instead"
    except OSError as error:
        return f"nothing was saved to {folder}: {error}"
    return None


def _open_checkpoints(
    folder: Path | None, parallel: Parallel, identity: dict[str, Any]
) -> contextlib.AbstractContextManager["Checkpoints | None"]:
    if folder is None:
        return contextlib.nullcontext()
    from jax_aiter.recipe import resume  # Orbax is an extra of its own, and slow to import

    return resume.opened(folder, parallel, identity)


def train(arguments: argparse.Namespace) -> int:
    is_first = jax.process_index() == 0  # which alone speaks, samples, saves and plots
    if arguments.save and is_first:
        checkpoint.check_destination(arguments.save)
    source = checkpoint.find(arguments.model)
    source = source.with_layers(arguments.layers or source.config.layers)
    config = source.config
    corpus = _read_corpus(arguments, source)
    identity = _identity(arguments, config, corpus)
    if jax.process_count() > 1:
        _check_agreement(arguments, identity)
    parallel = Parallel(config, make_mesh(arguments.mesh))
    parallel.check(arguments.batch)
    memory.check_model(config, shards=parallel.size("fsdp", "tp"))
    memory.check_batch(config, arguments.batch * arguments.seq_len, parallel.size("dp", "fsdp"))

    logits, trained = _models(arguments, parallel)
    optimizer = training.adamw(arguments.lr, arguments.steps)
    shapes = jax.eval_shape(lambda x: training.State(x, optimizer.init(x)), param_shapes(config))
    shardings = parallel.shardings(shapes)
    say = output.printer(arguments) if is_first else lambda _: None
    device, parameters = jax.devices()[0].device_kind, parameter_count(config)
    devices = f"{parallel.mesh.size} x {device}" if parallel.mesh else device
    title = (
        f"{arguments.model} on {devices}, with {arguments.kernels} kernels in {arguments.precision}"
    )
    documents = len(corpus.boundaries) + 1
    packed = f" in {documents:,} documents" if documents > 1 else ""

    with _open_checkpoints(arguments.resume, parallel, identity) as checkpoints:
        losses = checkpoints.losses() if checkpoints else []
        if (done := len(losses)) > arguments.steps:
            raise InputError(
                f"{arguments.resume} is at step {done}, past --steps {arguments.steps}"
            )
        if checkpoints and done:
            state = checkpoints.restore(shapes)
        else:
            state = _initial_state(arguments, source, optimizer, parallel, shardings)
        jitted = training.make_step(trained, optimizer, shardings)
        step, kernels = _compile(arguments, jitted, state, corpus, parallel)
        memory.check_step(step)

        say(f"{title}: {parameters:,} parameters, {len(corpus.tokens):,} tokens of text{packed}")
        if done:
            say(f"Going on from step {done} in {arguments.resume}")
        batches = text.batches(corpus, arguments.batch, arguments.seq_len, arguments.seed, done)
        placed = map(parallel.put, batches)
        params, tokens_per_second = _fit(arguments, step, state, placed, losses, checkpoints)
    speed = f", at {tokens_per_second:,.0f} tokens/s" if len(losses) > done else ""
    peak = memory.peak()
    held = f", in {peak / 2**30:.1f} GiB" if peak else ""
    say(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}{speed}{held}")
    say(f"Kernels: {', '.join(kernels)}")

    sample = failure = None
    if not (math.isfinite(losses[-1]) and training.is_finite(params)):
        failure = f"training diverged by step {len(losses)}, and nothing was saved; lower --lr"
    elif arguments.save or _reads_bytes(config):
        params = parallel.on_the_host(params)
        if arguments.save and is_first:
            failure = _save(arguments.save, source, params)
        if _reads_bytes(config) and is_first:
            sample = _sample(arguments, source, logits, params, corpus.tokens)
    if arguments.save and not failure:
        say(f"Saved to {arguments.save}")
    if sample:
        say(f"\nA sample of what it learned:\n\n{output.printable(sample)}")

    if arguments.json:
        output.print_json(
            {
                "model": arguments.model,
                "device": device,
                "parameters": parameters,
                "documents": documents,
                "kernels": kernels,
                "precision": arguments.precision,
                "mesh": arguments.mesh,
                "resumed_from": done,
                "losses": losses,
                "tokens_per_second": tokens_per_second,
                "peak_bytes": peak,
                "sample": sample,
            }
        )
    if arguments.plot and is_first:
        output.save_plot(arguments.plot, lambda figure: _draw(figure, losses, title))
    if failure:
        print(f"jax-aiter: {failure}", file=sys.stderr)
    return 1 if failure else 0

"""The search over a grid of hyperparameters, and an estimate of the loss that further tuning could gain."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from runner.report.result import LEARNING_RATE_KEYS, SearchResult, Trial
from runner.report.values import Values, find_boundary_sides

Point = tuple[int, ...]  # a grid index for each dimension
Scores = dict[Point, float]  # validation losses, in the order of the trials; infinite where the run diverged

DEFAULT_MAX_TRIALS = 40

FIRST_BRACKETING_OFFSETS = (0, 2, -2, -6)  # far above the best learning rate the loss is erratic, so one is well below
MAX_BRACKETING_STRIDE = 8
MAX_BRACKETING_TRIALS = 14

# These three are fractions of the best loss.
TIE_TOLERANCE = 5e-4
CLEAR_INCREASE = 0.01
UNCONVERGED_GAIN = 0.15  # the most that a search in results/rivals gained after its learning rate was bracketed

MAX_STEPS_WITHOUT_GAIN = 3


@dataclass(frozen=True)
class SearchDimension:
    grid_values: list[Values]  # ascending
    start_index: int
    has_lower_bound: bool = False  # grid_values[0] is a hard bound, such as weight_decay=0, and so is not an edge

    @property
    def key(self) -> str:
        return next(iter(self.grid_values[0]))


SearchSpace = Sequence[SearchDimension]


def bracket_learning_rate(dimension: SearchDimension, evaluate: Callable[[int], float]) -> dict[int, float]:
    """Double the stride until the best grid index has a worse one on each side, and then bisect."""
    scores: dict[int, float] = {}
    last_index = len(dimension.grid_values) - 1
    first_indices = [dimension.start_index + offset for offset in FIRST_BRACKETING_OFFSETS]

    def get_next_indices() -> list[int]:
        if pending := [index for index in first_indices if 0 <= index <= last_index and index not in scores]:
            return pending
        tried, best_loss = sorted(scores), min(scores.values())
        ties = [position for position, index in enumerate(tried) if scores[index] == best_loss]
        position = ties[-1] if math.isfinite(best_loss) else 0  # up from a plateau, and down if all diverged
        best, below, above = tried[position], tried[max(position - 1, 0)], tried[min(position + 1, len(tried) - 1)]
        if best in (below, above) and 0 < best < last_index:
            stride = max(-MAX_BRACKETING_STRIDE, min(MAX_BRACKETING_STRIDE, 2 * (2 * best - below - above)))
            return [min(last_index, max(0, best + stride))]
        return [(best + other) // 2 for other in sorted((below, above), key=lambda other: -abs(other - best))]

    while len(scores) < MAX_BRACKETING_TRIALS and (untried := [i for i in get_next_indices() if i not in scores]):
        scores[untried[0]] = evaluate(untried[0])
    return scores


def run_search(space: SearchSpace, evaluate: Callable[[Point], float], max_trials: int) -> Scores:
    """Search along each dimension in turn, and then around the incumbent until it has no untried neighbour.

    A larger `max_trials` repeats the same trials first, so an interrupted or capped search can be continued.
    """
    scores: Scores = {}
    points = (point for point in _propose_points(space, scores) if point not in scores and _is_on_grid(space, point))
    for point in islice(points, max_trials):
        scores[point] = evaluate(point)
    return scores


def _propose_points(space: SearchSpace, scores: Scores) -> Iterator[Point]:
    """The caller adds each point that is new and on the grid to `scores` before it requests the next."""
    yield get_start_point(space)
    for axis in _list_axes(space):
        origin = find_incumbent(scores)
        for sign in (1, -1):
            end = yield from _propose_line(space, scores, origin, axis, sign)
            # A line that stays level can hide a gain that only another learning rate shows.
            if end != origin:
                yield from (_shift_point(end, other, -sign) for other in _list_learning_rate_axes(space, axis))
    while untried := _list_untried_neighbours(space, scores):
        yield untried[0]


def _propose_line(
    space: SearchSpace, scores: Scores, point: Point, axis: Point, sign: int
) -> Generator[Point, None, Point]:
    """Step away from `point` while the loss stays near the best. Return the last point at which it did."""
    steps_without_gain = 0
    while steps_without_gain < MAX_STEPS_WITHOUT_GAIN and _is_on_grid(
        space, next_point := _shift_point(point, axis, sign)
    ):
        yield next_point
        incumbent = find_incumbent(scores)
        if scores[next_point] > scores[incumbent] + CLEAR_INCREASE * abs(scores[incumbent]):
            break
        point, steps_without_gain = next_point, 0 if next_point == incumbent else steps_without_gain + 1
    return point


def _list_axes(space: SearchSpace) -> list[Point]:
    """As unit vectors."""
    return [tuple(int(other is dimension) for other in space) for dimension in space]


def _list_learning_rate_axes(space: SearchSpace, other_axis: Point) -> list[Point]:
    """The learning rate's axis, unless there is none or it is `other_axis`."""
    axes = zip(_list_axes(space), space, strict=True)
    return [axis for axis, dimension in axes if dimension.key in LEARNING_RATE_KEYS and axis != other_axis]


def _list_directions(space: SearchSpace) -> list[Point]:
    """The axes, and then the diagonals that raise the learning rate and lower another key.

    The best learning rate rises as the momentum or the weight decay falls, so a valley runs along those diagonals.
    """
    axes = _list_axes(space)
    return axes + [_shift_point(first, axis, -1) for axis in axes for first in _list_learning_rate_axes(space, axis)]


def _list_untried_neighbours(space: SearchSpace, scores: Scores) -> list[Point]:
    incumbent = find_incumbent(scores)
    neighbours = [_shift_point(incumbent, direction, sign) for direction in _list_directions(space) for sign in (1, -1)]
    return [point for point in neighbours if _is_on_grid(space, point) and point not in scores]


def _shift_point(point: Point, direction: Point, sign: int) -> Point:
    return tuple(index + sign * step for index, step in zip(point, direction, strict=True))


def _is_on_grid(space: SearchSpace, point: Point) -> bool:
    return all(0 <= index < len(dimension.grid_values) for dimension, index in zip(space, point, strict=True))


def get_start_point(space: SearchSpace) -> Point:
    return tuple(dimension.start_index for dimension in space)


def get_values(space: SearchSpace, point: Point) -> Values:
    grid_values = [dimension.grid_values[index] for dimension, index in zip(space, point, strict=True)]
    return {key: value for values in grid_values for key, value in values.items()}


def find_best_point(scores: Scores) -> Point:
    return min(scores, key=scores.__getitem__)


def find_incumbent(scores: Scores) -> Point:
    """The earliest point that ties with the best, so that the search does not follow a key that has no effect."""
    best_loss = min(scores.values())
    return next(point for point, loss in scores.items() if loss <= best_loss + TIE_TOLERANCE * abs(best_loss))


def summarize_search(space: SearchSpace, scores: Scores) -> SearchResult:
    keys, incumbent = [dimension.key for dimension in space], find_incumbent(scores)
    unsearched_keys = [key for axis, key in enumerate(keys) if len({point[axis] for point in scores}) == 1]
    bounded_keys = [key for axis, key in enumerate(keys) if space[axis].has_lower_bound and incumbent[axis] == 0]
    sides = find_boundary_sides(
        dict(zip(keys, incumbent, strict=True)), [dict(zip(keys, each, strict=True)) for each in scores]
    )
    boundary_keys = [key for key in sides if key not in unsearched_keys + bounded_keys]
    converged = not boundary_keys and not _list_untried_neighbours(space, scores)
    losses = [loss for loss in scores.values() if math.isfinite(loss)]
    if not losses:
        remaining_gain = 0.0
    elif converged:
        remaining_gain = _estimate_discretization_error(space, scores)
    else:  # nothing bounds it, so allow a typical search's whole gain, or this search's gain again
        remaining_gain = max(UNCONVERGED_GAIN * abs(min(losses)), losses[0] - min(losses))
    return SearchResult(
        trials=[Trial(values=get_values(space, point), loss=loss) for point, loss in scores.items()],
        converged=converged,
        boundary_keys=boundary_keys,
        unsearched_keys=unsearched_keys,
        remaining_gain=remaining_gain,
    )


def _estimate_discretization_error(space: SearchSpace, scores: Scores) -> float:
    """How much lower the loss of a converged search could be between grid values.

    It is the sum, over the search's directions, of the depth of a parabola through the incumbent and its two
    neighbours. A direction that ends at a lower bound adds nothing.
    """
    incumbent, total = find_incumbent(scores), 0.0
    loss = scores[incumbent]
    max_increase = abs(loss) / 2  # a larger one is an instability, and the minimum may then lie half a step away
    for direction in _list_directions(space):
        neighbours = [_shift_point(incumbent, direction, sign) for sign in (1, -1)]
        match sorted(max(0.0, scores[point] - loss) for point in neighbours if point in scores):
            case [smaller, larger] if larger > max_increase:
                total += min(smaller, max_increase) / 8
            case [smaller, larger] if larger > 0:
                total += (larger - smaller) ** 2 / (8 * (smaller + larger))
    return total

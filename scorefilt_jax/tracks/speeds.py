"""What the speeds between fixes say of them, before any model is fitted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scorefilt_jax.tracks.animal import HOUR, Animal, gaps

# An animal can go this many times as fast as all but this share of the moves that are borne out.
HEADROOM, FASTEST_SHARE = 1.5, 0.01
# A GPS is often wrong by the first of these, seldom by the second, and hardly ever by the third.
NEAR_KM, WILD_KM, FAR_KM = 0.1, 0.5, 2.0
RARE = 0.01
# No animal goes out and back at the first of these speeds in km/h, or keeps up the second.
NO_DETOUR, NO_ANIMAL = 130.0, 250.0
# Between fixes an hour apart, a whole trip at this speed could go unseen; less, if they are closer.
UNSEEN_TRIP = 60.0
# But it is not this many times as fast as anything that is seen.
SPRINT = 3.0
# A step may be this many standard deviations of error longer than the move behind it.
SLACK = 3.0


def _needed(animal: Animal, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The least speed in km/h that joins these fixes."""
    error = SLACK * np.sqrt(animal.variances[start] + animal.variances[end])
    length = np.maximum(np.hypot(*(animal.y[end] - animal.y[start]).T) - error, 0)
    return length / np.maximum((animal.time[end] - animal.time[start]) / HOUR, 1e-9)


def reach_of(animals: Sequence[Animal], top_speed: float | None) -> float:
    """A speed in km/h that the animals are known to go at, with some room.

    It comes from the steps between precise fixes that are not spikes. A top speed may be far too
    generous, so it adds only the trips that could go unseen.
    """
    speeds = []
    for animal in animals:
        steps, hours = _lengths(animal.y, 1), gaps(animal.time)[1:]
        sound = animal.is_precise & ~_turns_back(animal.y)
        # Over a short gap, the errors would pass for speed.
        usable = sound[:-1] & sound[1:] & (hours >= max(np.median(hours) / 2, 1e-9))
        usable[1:-1] &= 2 * _lengths(animal.y, 3) > steps[1:-1]
        speeds.append(steps[usable] / hours[usable])
    pooled = np.concatenate(speeds)
    guess = HEADROOM * float(np.quantile(pooled, 1 - FASTEST_SHARE)) if len(pooled) else 0.0
    # Animals that are only ever seen at rest or on a brief trip have shown no speed but that.
    gap = float(np.median(np.concatenate([gaps(animal.time)[1:] for animal in animals])))
    trips = np.concatenate([could_be_trips(animal) for animal in animals])
    if top_speed is not None or (guess * gap < 2 * NEAR_KM and are_common(trips)):
        return min(max(guess, _unseen(gap)), top_speed or np.inf)
    return guess


def _unseen(hours: Any) -> Any:
    return UNSEEN_TRIP * np.clip(hours, 1e-3, 1)


def could_be_trips(animal: Animal) -> np.ndarray:
    """The precise fixes far out and back, at a speed at which a whole trip could go unseen."""
    limit, far = _unseen(gaps(animal.time)[1:]), _lengths(animal.y, 1) > FAR_KM
    return within_reach(animal, limit) & _on_both_sides(far) & _turns_back(animal.y)


def darts(animal: Animal) -> np.ndarray:
    """The precise fixes far out and back, faster than a trip: many such errors hide each other."""
    fast = of_steps(animal, np.arange(len(animal.y))) > UNSEEN_TRIP
    legs = _on_both_sides(fast & (_lengths(animal.y, 1) > WILD_KM))
    return animal.is_precise & legs & _turns_back(animal.y)


def _bear_each_other_out(animal: Animal) -> np.ndarray:
    """Two precise fixes together, far off but in reach: a GPS is hardly ever so wrong twice."""
    lengths, rows = _lengths(animal.y, 1), np.arange(len(animal.y))
    far = (lengths > FAR_KM) & (of_steps(animal, rows) <= _unseen(gaps(animal.time)[1:]))
    pairs = far[:-2] & far[2:] & (4 * lengths[1:-1] < np.minimum(lengths[:-2], lengths[2:]))
    return animal.is_precise & (np.pad(pairs, (1, 2)) | np.pad(pairs, (2, 1)))


def are_common(marked: np.ndarray) -> bool:
    """Whether there are too many of these fixes for gross errors of a GPS."""
    return bool(np.sum(marked) >= max(3, RARE * len(marked)))


def _turns_back(y: np.ndarray) -> np.ndarray:
    """Whether each fix, alone or with a neighbour, lies far off a short way past it. Ends may."""

    def apart(first: int, second: int) -> np.ndarray:
        return np.hypot(*(padded[2 + first :][: len(y)] - padded[2 + second :][: len(y)]).T)

    padded = np.pad(y, ((2, 2), (0, 0)), "reflect")
    ways = (-1, 1), (-1, 2), (-2, 1)
    return np.any([2 * apart(a, b) < np.minimum(apart(a, 0), apart(0, b)) for a, b in ways], axis=0)


def _lengths(y: np.ndarray, lag: int) -> np.ndarray:
    return np.hypot(*(y[lag:] - y[:-lag]).T)


def of_steps(animal: Animal, rows: np.ndarray) -> np.ndarray:
    """The least speeds that join each of these fixes to the next."""
    return _needed(animal, rows[:-1], rows[1:])


def _detours(animal: Animal) -> np.ndarray:
    """How far each fix lies from the straight line between its neighbours; an end, from its one."""
    y, n = animal.y, len(animal.y)
    start, end = y[np.r_[1, : n - 1]], y[np.r_[1:n, n - 2]]
    chord = end - start
    along = np.sum((y - start) * chord, axis=1) / np.maximum(np.sum(chord**2, axis=1), 1e-30)
    return np.hypot(*(y - start - np.clip(along, 0, 1)[:, None] * chord).T)


def _on_both_sides(steps: np.ndarray) -> np.ndarray:
    return np.append(steps, True) & np.append(True, steps)


def within_reach(animal: Animal, top_speed: float | np.ndarray) -> np.ndarray:
    """The precise fixes that the animal could have gone to and come from."""
    slow = of_steps(animal, np.arange(len(animal.y))) <= top_speed
    return animal.is_precise & _on_both_sides(slow)


def beyond_doubt(animal: Animal, top_speed: float) -> np.ndarray:
    """The precise fixes that are near both neighbours, on a trip, or too far off for an error."""
    lengths, reached = _lengths(animal.y, 1), within_reach(animal, top_speed)
    # Five fixes in a row that each lead on from the last, and get somewhere, are a trip.
    leads_on = reached & ~_turns_back(animal.y)
    runs = np.lib.stride_tricks.sliding_window_view(leads_on, 5).all(axis=1)
    on_trip = np.pad(runs & (_lengths(animal.y, 4) > 2 * WILD_KM), 2)
    far, near = ~_on_both_sides(lengths <= FAR_KM), _on_both_sides(lengths < NEAR_KM)
    return (reached & far) | on_trip | (animal.is_precise & near) | _bear_each_other_out(animal)


def suspicion(animal: Animal, top_speed: float) -> np.ndarray:
    """Up to a half for a precise fix that is kept, by the speed that its detour takes."""
    hours = np.gradient((animal.time - animal.time[0]) / HOUR)
    speeds = np.maximum(_detours(animal) - NEAR_KM, 0) / np.maximum(hours, 1e-9)
    squares = np.where(animal.is_precise & ~animal.keep, speeds**2, 0.0)
    return squares / np.maximum(squares + (top_speed / 2) ** 2, 1e-30) / 2


def _shorter_leg(steps: np.ndarray, skips: np.ndarray) -> np.ndarray:
    """The lesser of the ways to and from each fix, or to and from a pair that it is one of.

    The first and last fix are judged by the next two, which ``skips`` reach.
    """
    into, onward = np.append(skips[0], steps), np.append(steps, skips[-1])
    # A pair counts for less, so that good fixes between two bad ones are not the first to go.
    pairs = np.pad(0.8 * np.minimum(steps[:-2], steps[2:]), 2)
    return np.max([np.minimum(into, onward), pairs[:-1], pairs[1:]], axis=0)


def too_fast(animal: Animal, reach: float, top_speed: float | None) -> np.ndarray:
    """The fixes to drop, fastest first, until none is too fast for the fixes on both sides.

    Below the top speed, these must be out of reach, and go far out and straight back.
    """
    left, paired = np.arange(len(animal.y)), _bear_each_other_out(animal)
    while len(left) > 3:
        need = _shorter_leg(*(_needed(animal, left[:-k], left[k:]) for k in (1, 2)))
        y, hours = animal.y[left], np.gradient((animal.time[left] - animal.time[0]) / HOUR)
        limit = np.clip(np.minimum(_unseen(hours), SPRINT * reach), max(reach, 1e-9), NO_DETOUR)
        wild = (_shorter_leg(_lengths(y, 1), _lengths(y, 2)) > WILD_KM) & _turns_back(y)
        excess = (wild & ~paired[left]) * need / np.where(animal.is_precise[left], limit, NO_DETOUR)
        excess = np.maximum(excess, need / (top_speed or np.inf))
        excess = np.pad(np.where(animal.keep[left], 0.0, excess), 1)
        worst = (excess[1:-1] > np.maximum(excess[:-2], 1)) & (excess[1:-1] >= excess[2:])
        if not worst.any():
            break
        left = left[~worst]
    return ~np.isin(np.arange(len(animal.y)), left)

import pytest
import torch
from exact import KINDS, every_sequence, network, padded, plain_log_probs

from unforced.decoding.beam import beam_search
from unforced.decoding.plan import Plan
from unforced.decoding.rollout import roll_out

SOURCES = [[1, 2, 1, 1, 2, 2, 1, 2, 1, 0], [2, 0], [1, 1, 0], [0]]


def plain_beam(policy, source, width, limit, penalty):
    live, done = [(0.0, [])], []
    for length in range(1, limit + 1):
        rows = [[*row, token] for _, row in live for token in range(policy.vocabulary_size)]
        scored = [
            (plain_log_probs(policy, padded([source]), row).sum().item(), row) for row in rows
        ]
        scored.sort(reverse=True)
        ended = [one for one in scored[:width] if one[1][-1] == 0 or length == limit]
        done = sorted(done + [(s / length**penalty, row) for s, row in ended], reverse=True)[:width]
        live = [one for one in scored if one[1][-1] != 0][:width]
        if len(done) == width and live[0][0] / length**penalty <= done[-1][0]:
            break
    return done


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
@pytest.mark.parametrize("penalty", [0.0, 1.0])
@torch.no_grad()
def test_a_batch_equals_a_plain_search_on_each_source(kind, penalty):
    policy = network(kind, 4, seed=1)
    beams = beam_search(policy, policy.encode(padded(SOURCES)), 3, 5, penalty)
    plain = [one for source in SOURCES for one in plain_beam(policy, source, 3, 5, penalty)]
    assert beams.tokens.tolist() == [row for _, row in plain]
    assert beams.scores.flatten().tolist() == pytest.approx([value for value, _ in plain])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_a_beam_of_one_is_greedy(kind, seed):
    policy = network(kind, 5, seed=seed)
    memory = policy.encode(padded(SOURCES))
    plan = Plan(given=torch.empty(4, 0, dtype=torch.long), limits=torch.full((4,), 7))
    greedy = roll_out(policy, memory, plan).tokens.tolist()
    assert beam_search(policy, memory, 1, 7).tokens.tolist() == greedy


def test_a_wide_beam_lists_every_sequence_in_order_and_marks_the_rest():
    policy, source = network("gru"), padded(SOURCES[:1])
    beams = beam_search(policy, policy.encode(source), 20, 3)
    ranked = sorted(every_sequence(3), key=lambda row: -plain_log_probs(policy, source, row).mean())
    assert beams.tokens.tolist()[:15] == ranked
    assert beams.scores[0].isfinite().tolist() == [True] * 15 + [False] * 5


def test_outputs_begin_with_the_given_tokens():
    policy, given = network("transformer"), [[2, 1], [], [1, 0], [1]]
    beams = beam_search(policy, policy.encode(padded(SOURCES)), 2, 5, given=padded(given))
    for index, row in enumerate(beams.tokens.tolist()):
        assert row[: len(given[index // 2])] == given[index // 2]


def test_each_source_has_its_own_limit():
    policy, limits = network("transformer"), [1, 4, 2, 3]
    together = beam_search(policy, policy.encode(padded(SOURCES)), 3, torch.tensor(limits))
    alone = [
        row
        for source, limit in zip(SOURCES, limits, strict=True)
        for row in beam_search(policy, policy.encode(padded([source])), 3, limit).tokens.tolist()
    ]
    assert together.tokens.tolist() == alone

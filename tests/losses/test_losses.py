import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from unforced.losses.returns import (
    generalized_advantages,
    group_normalized,
    leave_one_out,
    on_last_token,
    returns,
)
from unforced.losses.tokens import entropy, log_probability
from unforced.models import output


@pytest.mark.parametrize("scale", [1.0, 1.7])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_log_probability_is_minus_the_cross_entropy(smoothing, scale):
    torch.manual_seed(0)
    logits = (5 * torch.randn(7, 11, dtype=torch.float64)).requires_grad_()
    targets, weights = torch.randint(11, (7,)), torch.randn(7, dtype=torch.float64)
    fast = log_probability(logits, targets, smoothing, scale)
    plain = -F.cross_entropy(logits * scale, targets, reduction="none", label_smoothing=smoothing)
    assert_close(fast, plain)
    assert_close(*(torch.autograd.grad(one @ weights, logits) for one in (fast, plain)))


def test_a_nearly_certain_token_keeps_its_gradient_in_bf16():
    logits = torch.tensor([[8.0, 0.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    log_probability(logits, torch.tensor([0])).backward()
    assert logits.grad[0, 0].item() == pytest.approx(6.7e-4, rel=0.02)


def test_entropy_ignores_impossible_tokens():
    logits = torch.tensor([[0.0, 0.0, -torch.inf]], requires_grad=True)
    entropy(logits).backward()
    assert entropy(logits).item() == pytest.approx(0.693147)
    assert logits.grad.isfinite().all()


def test_chunks_give_the_values_and_gradient_of_one_pass(monkeypatch):
    monkeypatch.setattr(output, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(output, "FEWEST_ROWS", 32)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (333, 9))
    targets, sizes = torch.randint(9, (333,)), []

    def of_chunk(hidden, targets):
        sizes.append(len(hidden))
        return log_probability(hidden @ weight.T, targets)

    chunked = output.in_chunks(of_chunk, 9, hidden, targets)
    assert max(sizes) == 32
    whole = of_chunk(hidden, targets)
    assert_close(chunked, whole)
    assert_close(*(torch.autograd.grad(one.sum(), (hidden, weight)) for one in (chunked, whole)))


def test_returns_match_a_hand_calculation_and_ignore_padding():
    rewards = torch.tensor([[1.0, 2.0, 4.0]])
    assert returns(rewards).tolist() == [[7, 6, 4]]
    assert returns(rewards, 0.5).tolist() == [[3, 4, 4]]
    assert returns(F.pad(rewards, (0, 3)), 0.5).tolist() == [[3, 4, 4, 0, 0, 0]]


def test_a_final_reward_lands_on_the_last_real_token():
    rewards = on_last_token(torch.tensor([5.0, 7.0]), torch.tensor([1, 3]), 4)
    assert rewards.tolist() == [[5, 0, 0, 0], [0, 0, 7, 0]]


def test_group_baselines_use_only_their_own_source():
    values = torch.tensor([1.0, 2.0, 6.0, 0.1, 0.1, 0.1])
    assert_close(leave_one_out(values, 3), torch.tensor([4.0, 3.5, 1.5, 0.1, 0.1, 0.1]))
    assert not (values - leave_one_out(values, 3))[3:].any()
    normalized = torch.tensor([-2.0, -1.0, 3.0, 0, 0, 0]) / (7**0.5 + 1e-4)
    assert_close(group_normalized(values, 3), normalized)


def test_generalized_advantages_span_one_step_to_the_whole_return():
    rewards, values = torch.tensor([[1.0, 2.0, 0.0]]), torch.tensor([[0.5, 1.5, 99.0]])
    mask = torch.tensor([[True, True, False]])
    assert generalized_advantages(rewards, values, mask, 0.0).tolist() == [[2, 0.5, 0]]
    assert generalized_advantages(rewards, values, mask, 1.0).tolist() == [[2.5, 0.5, 0]]

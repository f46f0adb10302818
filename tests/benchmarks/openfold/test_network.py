"""The network, the loss and the metric against parity/openfold, on the reference's stored features."""

import collections

import numpy as np
import pytest
import torch
from pytest import approx

from mlhpc.benchmarks.openfold import loss
from mlhpc.benchmarks.openfold.metric import lddt
from mlhpc.benchmarks.openfold.network import attention, frames, layers, memory
from mlhpc.benchmarks.openfold.network.model import AlphaFold
from mlhpc.benchmarks.openfold.network.stacks import EvoformerBlock, Kept, Masks, TemplateBlock
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.core.distributed.device import Hardware
from tests.support.commands import shared
from tests.support.openfold import batch_of, listed, network, stored_sample
from tests.support.training import golden, norm


@pytest.fixture(scope="module")
def gold():
    return golden("openfold")


@pytest.fixture(scope="module")
def small(gold):
    return network(gold["network"])


def differentiated(model, batch, recompute=0.0):
    """The prediction, the terms, the summed loss, and each tensor's gradient."""
    folded = model(batch, recompute)
    terms = loss.loss_terms(folded, batch)
    total = loss.sample_losses(loss.without_broken_terms(terms)[0], batch).sum()
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = map(torch.Tensor.detach, torch.autograd.grad(total, parameters, materialize_grads=True))
    return folded, terms.detach(), total.item(), dict(zip(names, gradients, strict=True))


def total_norm(gradients):
    return norm([norm(gradient) for gradient in gradients])


def assert_losses(wanted, model, batch, tolerance, recompute=0.0):
    folded, terms, total, gradients = differentiated(model, batch, recompute)
    assert {
        **dict(zip(loss.TERMS, terms[:, 0].tolist(), strict=True)),
        "loss": total,
        "lddt": lddt(folded.atoms, batch).chains.item(),
        "renamed_residues": loss.prefers_alternative(batch, folded.atoms).sum().item(),
    } == approx({key: wanted[key] for key in (*loss.TERMS, "loss", "lddt", "renamed_residues")}, rel=tolerance)
    return folded, gradients


def test_every_module_gives_the_references_output(gold, small):
    batch, calls = batch_of(stored_sample("train_0", 1)), collections.defaultdict(list)
    hooks = [
        module.register_forward_hook(lambda _, inputs, output, name=name: calls[name].append(output))
        for name, module in small.named_modules()
    ]
    with torch.no_grad():
        folded = small(batch)
        for hook in hooks:
            hook.remove()
        (m, z, s), trajectory = calls["evoformer_stack"][1], folded.trajectory
        groups = torch.eye(4).repeat(*folded.groups.origin.shape[:-1], 1, 1)
        groups[..., :3, :3], groups[..., :3, 3] = folded.groups
        special = {
            "pass0/input_embedder.m": calls["input_embedder"][0],
            "pass0/input_embedder.z": small.input_embedder.pair(batch["target_feat"], batch["residue_index"]),
            "pass0/template_pair_embedder": calls["template_pair_embedder"][0][0],
            **{
                f"pass0/evoformer_stack.{key}": value
                for key, value in zip("mzs", calls["evoformer_stack"][0], strict=True)
            },
            **{
                f"pass{number}/recycling_embedder.{key}": value
                for number in range(2)
                for key, value in zip("mz", calls["recycling_embedder"][number], strict=True)
            },
            "pass1/pair": z,
            "pass1/single": s,
            "pass1/msa": m[:, :6],
            "pass1/sm_single": trajectory.singles[:, -1],
            "pass1/final_atom_positions": frames.atom37_positions(folded.atoms, batch["aatype"]),
            "pass1/lddt_logits": folded.lddt_logits,
            "pass1/masked_msa_logits": folded.masked_msa_logits,
            "pass1/experimentally_resolved_logits": small.auxiliary_heads["experimentally_resolved"](s),
            "pass1/distogram_logits": folded.distogram_logits[:, :8],
            "pass1/sm_frames": torch.cat([trajectory.quaternions, trajectory.frames.origin], -1),
            "pass1/sm_unnormalized_angles": folded.raw_angles,
            "pass1/sm_sidechain_frames": groups,
        }
    for key, wanted in np.load(shared("parity/openfold/modules.npz")).items():
        ours = special[key] if key in special else calls[key.removeprefix("pass0/")][0]
        real = ~np.isnan(wanted)
        difference = np.broadcast_to(ours[0].numpy(), wanted.shape)[real] - wanted[real]
        assert norm(difference) <= gold["tolerances"]["module_norm_rel"] * norm(wanted[real]), key


@pytest.fixture(params=["unpadded", "padded", "as if large"])
def way(request, monkeypatch):
    """The last way runs in chunks, by our own backward attention, and computes all that it can anew."""
    if request.param == "as if large":
        monkeypatch.setattr(layers, "_VALUES_PER_THREAD", 16384 // torch.get_num_threads())
        monkeypatch.setattr(layers, "_LEAST_TO_RECOMPUTE", 0)
        monkeypatch.setattr(attention, "_LEAST_LOGITS_TO_RECOMPUTE", 0)
    return {"padded": request.param != "unpadded", "recompute": 0.5 if request.param == "as if large" else 0.0}


def test_losses_and_gradients_are_the_references(gold, small, way):
    tolerances = gold["tolerances"]
    for wanted in gold["losses"]:
        batch = batch_of(stored_sample(wanted["file"], wanted["recycling"], way["padded"]))
        _, gradients = assert_losses(wanted, small, batch, tolerances["loss_term_rel"], way["recompute"])
        assert total_norm(gradients.values()) == approx(wanted["gradient_norm"], rel=tolerances["gradient_norm_rel"])
        if wanted["file"] == "train_1":
            assert {name: norm(gradient) for name, gradient in gradients.items()} == approx(
                gold["gradient_norms"], rel=tolerances["gradient_norm_rel"], abs=tolerances["gradient_norm_abs"]
            )


def test_a_batch_gives_the_sum_of_its_samples_gradients(gold, small, way):
    """These differ in residues, rows and templates. The last has no template and no extra row."""
    samples = [stored_sample(name, 0) for name in ("train_0", "train_1", "val_2")]
    together = differentiated(small, batch_of(*samples), way["recompute"])
    alone = [differentiated(small, batch_of(sample)) for sample in samples]
    torch.testing.assert_close(together[1], torch.cat([each[1] for each in alone], 1), rtol=2e-5, atol=0)
    relative, absolute = (gold["tolerances"][f"gradient_norm_{kind}"] for kind in ("rel", "abs"))
    for name, gradient in together[3].items():
        wanted = sum(each[3][name] for each in alone)
        assert norm(gradient - wanted) <= relative * norm(wanted) + absolute, name


@pytest.mark.exhaustive
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_under_autocast_every_tensor_gets_a_gradient_and_the_loss_stays_close(small, way, precision, tolerance):
    batch, hardware = batch_of(stored_sample("train_1", 1)), Hardware(torch.device("cpu"), precision)
    _, _, wanted, wanted_gradients = differentiated(small, batch)
    with hardware.autocast():
        folded = small(batch, way["recompute"])
    total = loss.sample_losses(loss.loss_terms(folded, batch), batch).sum()
    gradients = torch.autograd.grad(total, list(small.parameters()), allow_unused=True)
    assert total.item() == approx(wanted, rel=tolerance)
    for gradient, (name, full) in zip(gradients, wanted_gradients.items(), strict=True):
        assert "experimentally_resolved" in name or (gradient.isfinite().all() and gradient.dtype == full.dtype), name


@pytest.mark.slow
def test_the_full_size_network_is_the_references(gold):
    wanted, tolerances = gold["full"], gold["tolerances"]
    model = network(wanted["network"], "weights_full.json")
    batch = batch_of(stored_sample(wanted["file"], wanted["recycling"]))
    folded, gradients = assert_losses(wanted, model, batch, tolerances["full_loss_rel"])
    alpha_carbons = folded.atoms[0, :, 1].detach()
    np.testing.assert_allclose(alpha_carbons, wanted["ca_positions"], rtol=0, atol=tolerances["full_position_abs"])
    assert {
        module: total_norm(value for name, value in gradients.items() if name.startswith(f"{module}."))
        for module in wanted["gradient_norms"]
    } == approx(wanted["gradient_norms"], rel=tolerances["gradient_norm_rel"])


def test_the_default_sizes_give_the_references_tensors_in_its_optimisers_order(gold):
    sizes = OpenFoldHparams()
    assert {name: getattr(sizes, name) for name in gold["full"]["network"]} == gold["full"]["network"]
    with torch.device("meta"):
        model = AlphaFold(sizes)
    shapes = [(name, list(value.shape)) for name, value in model.named_parameters()]
    assert shapes == [(entry["name"], entry["shape"]) for entry in listed("weights_full.json")]
    assert list(model.state_dict()) == [name for name, _ in shapes]
    assert (len(shapes), sum(map(torch.numel, model.parameters()))) == (
        gold["full"]["tensors"],
        gold["full"]["parameters"],
    )
    assert sum(map(torch.numel, network(gold["network"]).parameters())) == gold["parameters"]


def test_fresh_weights_have_the_references_statistics(gold):
    torch.manual_seed(0)
    state = AlphaFold(OpenFoldHparams(evoformer_blocks=1, extra_msa_blocks=1, template_blocks=1)).state_dict()
    assert set(gold["init"]) <= set(state)
    for name, value in state.items():
        if name not in gold["init"]:
            assert (value == float("layer_norm" in name and name.endswith("weight"))).all(), name
            continue
        mean, deviation, largest = gold["init"][name]
        noise = 6 / value.numel() ** 0.5
        assert value.mean().item() == approx(mean, abs=noise * deviation + 1e-3), name
        assert value.std().item() == approx(deviation, rel=noise, abs=1e-6), name
        is_bounded = largest < 2.4 * deviation or deviation < 1e-6
        assert value.abs().max().item() == approx(largest, rel=0.02 if is_bounded else 0.4), name


def test_a_term_that_is_not_finite_counts_as_zero_for_the_whole_batch(small):
    samples = [stored_sample(name, 0) for name in ("train_0", "train_1")]
    batch = batch_of(*samples)
    batch["chi_angles_sin_cos"][1, 3, 0] = float("nan")
    _, terms, total, gradients = differentiated(small, batch)
    assert loss.without_broken_terms(terms)[1] == 1

    folded = small(batch)
    sound = loss.loss_terms(folded, batch_of(*samples)) * torch.tensor([1, 1, 0, 1, 1, 1])[:, None]
    wanted = loss.sample_losses(sound, batch).sum()
    assert total == approx(wanted.item())
    wanted_gradients = torch.autograd.grad(wanted, list(small.parameters()), materialize_grads=True)
    torch.testing.assert_close(tuple(gradients.values()), wanted_gradients)


def test_a_network_that_gives_nothing_finite_keeps_its_loss():
    terms, broken = loss.without_broken_terms(torch.full((6, 2), float("nan")))
    assert terms.isnan().all() and broken == 0


def test_dropout_shares_its_masks_over_rows_or_columns_but_not_over_samples():
    torch.manual_seed(0)
    kept = Kept.draw(torch.empty(2, 50, 50, 40), torch.empty(2, 7, 50, 60))
    assert [tuple(each.shape) for each in kept] == [(2, 1, 50, 60), *[(2, 1, 50, 40)] * 3, (2, 50, 1, 40)]
    for factors, rate in zip(kept, (0.15, 0.25, 0.25, 0.25, 0.25), strict=True):
        assert factors.unique().tolist() == approx([0, 1 / (1 - rate)])
        assert (factors == 0).float().mean().item() == approx(rate, abs=0.03)
        assert not torch.equal(*factors)
    assert not torch.equal(kept.outgoing, kept.incoming)


def test_blocks_that_are_computed_anew_keep_their_dropout(gold, small):
    model = AlphaFold(OpenFoldHparams(**gold["network"]))
    model.load_state_dict(small.state_dict())
    batch, results = batch_of(stored_sample("train_0", 1)), []
    for seed, recompute in ((0, 0.0), (0, 1.0), (1, 0.0)):
        torch.manual_seed(seed)
        results.append(differentiated(model, batch, recompute))
    torch.testing.assert_close(results[0][3], results[1][3])
    assert results[0][2] != results[2][2]
    assert differentiated(model.eval(), batch)[2] == differentiated(small, batch)[2]


@pytest.mark.parametrize("stack", range(3), ids=["templates", "extra rows", "evoformer"])
def test_the_memory_that_a_block_keeps_is_estimated_closely_from_above(stack, monkeypatch):
    """Whatever is alive after the forward pass, on the CPU's own kernels, at the official widths."""
    monkeypatch.setattr(layers, "_LEAST_TO_RECOMPUTE", 0)
    monkeypatch.setattr(attention, "_LEAST_LOGITS_TO_RECOMPUTE", 0)
    sizes, shape = OpenFoldHparams(), memory.BatchShape(1, 64, 28, 128, 4)
    residues = torch.ones(1, 64)
    if stack == 0:
        block, inputs = TemplateBlock(sizes), [torch.ones(4, 64, 64, 64), residues.expand(4, -1)]
    else:
        cells = torch.ones(1, 128 if stack == 1 else 28, 64)
        masks = Masks.of(residues, cells, None if stack == 1 else torch.ones(1, 4, 64))
        m = torch.ones(*masks.cells.shape, 64 if stack == 1 else 256)
        block, inputs = EvoformerBlock(sizes, extra=stack == 1), [m, torch.ones(1, 64, 64, 128), masks]
    with torch.profiler.profile(profile_memory=True) as profile:
        outputs = block(*inputs, Kept())
    kept = sum(event.self_cpu_memory_usage for event in profile.events()) / 4
    del outputs
    assert 0.8 <= kept / memory.stack_costs(sizes, shape)[stack].stored <= 1.05


def test_a_device_without_fused_attention_keeps_no_logits(monkeypatch):
    monkeypatch.setattr(layers, "_LEAST_TO_RECOMPUTE", 0)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    rows, bias, kept = torch.ones(3, 2, 16, 4, requires_grad=True), torch.ones(1, 2, 16, 16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.shape) or saved, lambda saved: saved):
        attended = attention._attend(rows, rows, rows, bias)
    attended.sum().backward()
    assert bias.grad is not None and (3, 2, 16, 16) not in kept


def test_only_as_many_blocks_are_computed_anew_as_memory_demands():
    sizes, shape = OpenFoldHparams(), memory.BatchShape(1, 256, 124, 1024, 4)
    shares = [memory.share_to_recompute(sizes, shape, values) for values in (-1, 1e9, 1e10, 2e10, 1e11)]
    assert 1 == shares[0] == shares[1] > shares[2] > shares[3] > shares[4] == 0


def test_padded_pairs_do_not_overflow_float16_into_the_real_ones():
    """The official network has 52 outer products, whose biases add up to what this one has."""
    torch.manual_seed(0)
    block = EvoformerBlock(OpenFoldHparams(c_m=8, c_z=8, msa_heads=1, pair_heads=1, outer_dim=2))
    torch.nn.init.constant_(block.core.outer_product_mean.linear_out.bias, 70)
    residues = torch.tensor([[1.0, 1, 1, 0]])
    m, z = torch.randn(1, 2, 4, 8).half(), torch.randn(1, 4, 4, 8).half()
    with torch.no_grad(), Hardware(torch.device("cpu"), "fp16").autocast():
        _, z = block(m, z, Masks.of(residues, residues[:, None].expand(1, 2, 4)), Kept())
    assert z[:, :3, :3].isfinite().all()

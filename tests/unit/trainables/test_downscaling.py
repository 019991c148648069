import numpy as np
import pytest
import torch
from latebloom.trainables.downscaling import Downscaling
from latebloom.trainables.downscaling.ridge import Ridge
from scipy import ndimage

import latebloom as lb

SMALL = {"width": 8, "blocks": 1, "batch_size": 5}


def fields(seed=0, shape=(20, 13, 19)):
    return 280 + 10 * ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), (0, 1, 1))


LAND = np.random.default_rng(1).random((13, 19)) > 0.4


@pytest.fixture
def save(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "grids.npz", **arrays)
        return tmp_path / "grids.npz"

    return save


def fit(task, params=None, **loop):
    return lb.fit(task, SMALL | (params or {}), **{"epochs": 1, "callbacks": [], "device": "cpu"} | loop)


def test_bilinear_matches_scipy_on_masked_cells_with_unequal_factors_and_is_where_training_starts(save):
    t = fields()
    task = Downscaling(save(t=t, land=LAND), "t", [2, 3], mask="land", split=[12, 5])
    val = t[12:17, :12, :18]
    smooth = ndimage.zoom(val.reshape(5, 6, 2, 6, 3).mean((2, 4)), (1, 2, 3), order=1, mode="nearest", grid_mode=True)
    errors = (smooth - val)[:, LAND[:12, :18]]
    result, expected = fit(task, {"lr": 0}), pytest.approx([np.sqrt(np.mean(errors**2)), abs(errors).mean()], rel=1e-4)
    assert [result.baselines[f"baseline/bilinear/val/{name}"] for name in ("rmse", "mae")] == expected
    assert [result.metrics[f"val/{name}"] for name in ("rmse", "mae")] == expected


@pytest.mark.parametrize("samples", [5, 30])
def test_ridge_solves_the_normal_equations(samples):
    random = np.random.default_rng(0)
    x, y, new = (random.normal(size=shape) for shape in ((samples, 8), (samples, 3), (4, 8)))
    centred = x - x.mean(0)
    expected = (new - x.mean(0)) @ np.linalg.solve(centred.T @ centred + 0.7 * np.eye(8), centred.T @ y) + y.mean(0)
    np.testing.assert_allclose(Ridge(torch.tensor(x), torch.tensor(y)).predict(torch.tensor(new), 0.7), expected)


def test_ridge_recovers_fields_of_low_rank(save):
    t = np.einsum("tk,khw->thw", np.random.default_rng(0).normal(size=(40, 3)), fields(shape=(3, 8, 8)) - 280)
    baselines = fit(Downscaling(save(t=t), "t")).baselines
    assert baselines["baseline/ridge/val/rmse"] < 0.01 * baselines["baseline/bicubic/val/rmse"]


@pytest.mark.parametrize("network", ["linear", "residual", "unet"])
def test_each_network_learns_detail_from_a_static_input(save, network):
    height = np.random.default_rng(2).normal(size=(13, 19))
    task = Downscaling(save(t=fields() + 5 * height, height=height), "t", [2, 3], static="height")
    result = fit(task, {"network": network, "lr": 0.01}, steps_per_epoch=30)
    assert result.metrics["val/rmse"] < 0.5 * result.baselines["baseline/bilinear/val/rmse"]
    coarse, static, *_ = task.data("val", task.hp).tensors
    assert torch.equal(result.model(coarse), result.model(coarse, static))


def test_missing_cells_reach_neither_loss_nor_gradient(save):
    t = fields()
    t[:, :8, :12], t[3, 9, 9], t[5] = np.nan, np.inf, np.nan
    task = Downscaling(save(u=t, v=fields(1)), ["u", "v"], 2, vector=True)
    result = fit(task, {"mae_weight": 1, "gradient_weight": 1, "angle_weight": 1})
    assert np.isfinite([*result.metrics.values(), *result.baselines.values()]).all()
    batch = list(task.data("train", task.hp).tensors)
    output = result.model(batch[0]).detach().requires_grad_()
    sum(loss.total for loss in task.losses(output, batch).values()).backward()
    assert ((output.grad != 0).any(1).numpy() == np.isfinite(t[:14, :12, :18])).all()


def test_the_losses_match_numpy(save):
    true = np.stack([fields(0), fields(1)], 1)[:, :, :12, :16] - 280
    land = LAND[:12, :16]
    task = Downscaling(save(u=true[:, 0], v=true[:, 1], land=land), ["u", "v"], mask="land", vector=True)
    task.hp = task.Params(mae_weight=1, gradient_weight=1, angle_weight=1)
    batch, true = list(task.data("train", task.hp).tensors), true[:14]
    output = task.baselines(task.hp)["bilinear"](batch)
    guess = output.numpy()
    error = (guess - true) / np.sqrt(((guess - true)[..., land] ** 2).mean((0, 2)))[:, None, None]
    steps = [np.diff(error, axis=2)[..., land[1:] & land[:-1]], np.diff(error, axis=3)[..., land[:, 1:] & land[:, :-1]]]
    angle = np.angle((guess[:, 0] + 1j * guess[:, 1]) / (true[:, 0] + 1j * true[:, 1]))[:, land]
    expected = {
        "mse": 1,
        "mae": abs(error[..., land]).mean(),
        "gradient": (np.concatenate(steps, -1) ** 2).mean(),
        "angle": (1 - np.cos(angle)).mean(),
    }
    losses = {name: float(loss.total / loss.weight) for name, loss in task.losses(output, batch).items()}
    assert losses == pytest.approx(expected, rel=1e-4)
    degrees = task.scores(output, batch)["angle_degrees"]
    assert float(degrees.total / degrees.weight) == pytest.approx(np.degrees(abs(angle)).mean(), rel=1e-3)


def test_later_time_steps_change_nothing_in_training(save):
    t = fields()
    first = fit(Downscaling(save(t=t), "t")).model.state_dict()
    t[14:] = 3 * t[14:] + 100
    torch.testing.assert_close(fit(Downscaling(save(t=t), "t")).model.state_dict(), first, rtol=0, atol=0)


def test_patches_are_aligned_and_cover_the_grid(save):
    place = np.arange(13 * 19).reshape(13, 19)
    task = Downscaling(save(t=np.stack([place] * 10), place=place), "t", [2, 3], static="place")
    patches, corners = task.data("train", task.Params(patch=5, patches_per_sample=6)), set()
    torch.manual_seed(0)
    for index in range(len(patches)):
        coarse, static, fine, valid = patches[index]
        assert fine.shape == valid.shape == (1, 10, 15) and torch.equal(static, fine)
        assert torch.equal(torch.nn.functional.avg_pool2d(fine, (2, 3)), coarse)
        corners.add(int(fine[0, 0, 0]))
    assert corners == {0, 3, 38, 41}


@pytest.mark.parametrize(("times", "patch"), [(20, 2), (1, None)], ids=["patches", "tiles"])
def test_a_part_of_the_grid_gets_its_own_static_inputs(save, times, patch):
    task = Downscaling(save(t=fields()[:times], land=LAND), "t", 2, static="land", tile=2)
    model = fit(task, {"patch": patch}).model
    batch = task.collate([task.data("train", task.hp)[3]])
    assert torch.equal(task.forward(model, batch), model(batch[0], batch[1]))
    with pytest.raises(lb.InputError, match=r"model\(coarse, static\)"):
        model(batch[0])


def test_a_file_may_bring_its_own_coarse_grids(save):
    t = fields(shape=(20, 12, 18))
    path = save(t=t, low=t.reshape(20, 6, 2, 6, 3).mean((2, 4)), extra=fields(1, (20, 6, 6)))
    own, averaged = (fit(Downscaling(path, "t", **how)) for how in ({"coarse": ["low", "extra"]}, {"factor": [2, 3]}))
    name = "baseline/bilinear/val/rmse"
    assert own.baselines[name] == pytest.approx(averaged.baselines[name], rel=1e-4)


def test_resume_matches_an_uninterrupted_run_on_patches_of_the_default_grid(tmp_path):
    task, params = Downscaling(), {"patch": 4}
    whole = fit(task, params, epochs=3, steps_per_epoch=3)
    fit(task, params, steps_per_epoch=3, dir=tmp_path)
    resumed = fit(task, params, epochs=3, steps_per_epoch=3, dir=tmp_path)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_netcdf_with_fill_values_gives_the_result_of_npz(save, tmp_path):
    netcdf, t = pytest.importorskip("netCDF4"), np.where(LAND, fields(), np.nan)
    with netcdf.Dataset(tmp_path / "grids.nc", "w") as file:
        axes = [file.createDimension(name, size).name for name, size in zip("tyx", t.shape, strict=True)]
        file.createVariable("t", "f8", axes, fill_value=-9999)[:] = np.ma.masked_invalid(t)
    assert fit(Downscaling(tmp_path / "grids.nc", "t")).baselines == fit(Downscaling(save(t=t), "t")).baselines


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"t2m": fields()}, {}, 'no variable "t". It has: t2m'),
        ({"t2m": fields()}, {"variables": []}, "must name what to predict.*t2m"),
        ({"t": np.arange(9)}, {}, r"shape \(9,\), which is no grid"),
        ({"t": fields()[..., :2]}, {}, "smaller than the factor"),
        ({"t": fields(), "u": fields()[1:]}, {"variables": ["t", "u"]}, r'"u" has shape \(19, 13, 19\)'),
        ({"t": fields(), "m": LAND.T}, {"mask": "m"}, r'"m" has shape \(19, 13\).*needs \(13, 19\)'),
        ({"t": fields(), "c": fields()[:, :6, :6]}, {"coarse": "c"}, "not a whole number of times"),
        ({"t": fields() * np.nan}, {}, "no valid cell in its train split"),
        ({"t": fields(), "m": LAND * 0}, {"mask": "m"}, 'no valid cell.*"m" is 0'),
        ({"t": fields()[:2]}, {}, "2 time steps, too few"),
        ({"t": fields()[0]}, {}, "0 tiles, too few"),
        ({"t": np.array([["a"]])}, {}, "not real numbers"),
        ({"t": np.array([{}], dtype=object)}, {}, "not a plain array"),
        ({"t": fields()}, {"factor": 0}, "task_args.factor"),
        ({"t": fields()}, {"vector": True}, "two or more variables"),
    ],
)
def test_bad_grids_are_refused_with_their_cause(save, arrays, options, message):
    with pytest.raises(lb.InputError, match=message):
        Downscaling(save(**arrays), **{"variables": "t"} | options)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b"", "is empty"), (b"1,2\n3,4", "neither"), (b"PK\x03\x04cut short", "damaged")],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "grids.npz").write_bytes(content)
    with pytest.raises(lb.InputError, match=message):
        Downscaling(tmp_path / "grids.npz", "t")

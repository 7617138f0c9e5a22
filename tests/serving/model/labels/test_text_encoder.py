"""Text search and added labels, on images whose file names list their colours."""

import json
import pickle
import shutil
import subprocess
import sys
import warnings

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale
from typer.testing import CliRunner

import eyespot
from browser_helpers import start_server
from catalog.runtime.errors import FreeWords, UserError
from colour_dataset import COLOUR_COMBINATIONS, build_colour_backbone, write_colour_dataset
from eyespot.command import app
from serving.collection import search
from serving.model.model import Model
from trainers.backbones import registry

SETTINGS = {"ladder.enabled": False, "backbone.name": "colours", "backbone.size": 32}
QUERY_FILE = "red-blue-pink.png"
pytestmark = pytest.mark.filterwarnings("ignore::catalog.runtime.errors.FreeWords")


def fit_colour_model(directory, labelled=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registered", {})
        registry.register_backbone("colours", build_colour_backbone, version=1, operations=1)
        labels = directory / "labels.csv" if labelled else None
        eyespot.fit(directory / "images", directory / "run", labels=labels, settings=SETTINGS)
    return Model(directory / "run")


@pytest.fixture(scope="module")
def colour_directory(get_cached_directory):
    def populate_directory(directory):
        write_colour_dataset(directory)
        fit_colour_model(directory)

    return get_cached_directory("colours", populate_directory)


@pytest.fixture(scope="module")
def text_model(colour_directory):
    return Model(colour_directory / "run")


@pytest.fixture
def model_copy(text_model, tmp_path):
    return Model(shutil.copytree(text_model.directory, tmp_path / "model"))


def parse_hit_colours(hits):
    return [set(hit.file.removesuffix(".png").split("-")) for hit in hits]


def find_ids_by_filename(model, substring):
    files, ids = model.collection.items.files, model.collection.ids
    return [item_id for item_id, file in zip(ids, files, strict=True) if substring in file]


def invoke_command(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def test_text_search_with_and_without_labels(text_model):
    hits = text_model.search(text="Blue", k=22)
    assert ["blue" in colours for colours in parse_hit_colours(hits)] == [True] * 21 + [False]
    assert hits[20].probabilities["Blue"] > hits[21].probabilities["Blue"]
    hits = text_model.search(text="cyan, pink and black", k=1)
    assert parse_hit_colours(hits) == [{"cyan", "pink", "black"}]
    hits = text_model.search(text="blue", with_labels="red", without_labels=["green", "pink"], k=4)
    assert all(
        colours & {"red", "blue", "green", "pink"} == {"red", "blue"}
        for colours in parse_hit_colours(hits)
    )
    hits = text_model.search(text="blue", with_labels="red", k=56)
    assert all("red" in colours for colours in parse_hit_colours(hits))


@pytest.mark.parametrize("swap", [("blue", "cyan"), ("red", "cyan"), ("blue", "green")])
def test_swap_of_text_or_labels_preserves_other_colours(text_model, colour_directory, swap):
    hits = text_model.search(colour_directory / "images" / QUERY_FILE, 1, swap=swap)
    assert parse_hit_colours(hits) == [{"red", "blue", "pink"} - {swap[0]} | {swap[1]}]
    assert set(hits[0].probabilities) == set(swap)


def test_unknown_label_warns_when_treated_as_text(text_model):
    with pytest.warns(FreeWords, match="'gren' is not a label.*mean the label 'green'"):
        text_model.search(with_labels="gren")
    with warnings.catch_warnings(action="error"):
        text_model.search(text="gren", with_labels="red")
        text_model.search(with_labels="gren", notes=(messages := []))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "The query is empty"),
        ({"text": " "}, "contains no words"),
        ({"text": "blue " * 11}, "too long: this text encoder accepts 12 tokens"),
        ({"text": "b" * 2000}, "too long"),
        ({"swap": ("red", "blue")}, "A swap needs a query image"),
        ({"text": "blue", "edit_weight": 1}, "edit weight need a query image"),
        ({"text": "blue", "without_labels": "blue"}, "both the text"),
        ({"with_labels": [*"abcdefghi"]}, "up to 8 names"),
    ],
)
def test_invalid_query_is_rejected(text_model, options, message):
    with pytest.raises(UserError, match=message):
        text_model.search(**options)


def test_longest_text_and_literal_end_token_are_not_truncated(text_model):
    assert "cyan" in parse_hit_colours(text_model.search(text="? " * 9 + "cyan"))[0]
    tower = text_model.label_registry.vocabulary.text_encoder.tower
    np.testing.assert_allclose(tower(["</s> cyan"]), tower(["? ? ? cyan"]))


def test_scores_are_independent_of_other_items_and_pickling(model_copy, colour_directory):
    def compute_scores():
        hits = model_copy.search(
            colour_directory / "images" / QUERY_FILE, 56, swap=("blue", "cyan")
        )
        return {hit.file: hit.score for hit in hits}

    before = compute_scores()
    model_copy.index.remove(find_ids_by_filename(model_copy, "black"))
    model_copy.index.add(colour_directory / "images" / "cyan-black-orange.png")
    model_copy.search_backend = lambda *arguments: search.search_in_process(
        *arguments[:2], pickle.loads(pickle.dumps(arguments[2]))
    )
    after = compute_scores()
    assert len(after) == 35 and after == pytest.approx({file: before[file] for file in after}, 1e-4)


def test_text_search_imports_neither_torch_nor_transformers(text_model):
    program = (
        "import sys; from serving.model.model import Model; Model(sys.argv[1]).search(text='blue');"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, text_model.directory])
    assert output == b"set()\n"


@pytest.mark.parametrize("example_source", ["name", "items", "images"])
def test_added_label_supports_classification_and_search(
    model_copy, colour_directory, example_source
):
    paths = sorted((colour_directory / "images").iterdir())
    is_cyan = np.array(["cyan" in path.name for path in paths])
    original_scores = model_copy.classify(paths)
    version_directory = model_copy.collection.version_directory
    name = "cyan" if example_source == "name" else "kind 7"
    model_copy.add_label(
        name,
        [path for path in paths if "cyan" in path.name][::3] if example_source == "images" else (),
        items=find_ids_by_filename(model_copy, "cyan")[::3] if example_source == "items" else (),
    )
    reloaded = Model(model_copy.directory)
    assert reloaded.version == model_copy.version
    assert reloaded.collection.version_directory == version_directory
    assert reloaded.labels == model_copy.labels and reloaded.labels[-1] == name
    scores = reloaded.classify(paths)
    np.testing.assert_allclose(scores[:, :-1], original_scores, atol=1e-6)
    assert roc_auc_score(is_cyan, scores[:, -1]) > 0.95
    assert example_source == "name" or ((scores[:, -1] > 0.5) == is_cyan).mean() > 0.85
    with warnings.catch_warnings(action="error"):
        hits = reloaded.search(with_labels=name, k=10)
        assert all("cyan" in colours for colours in parse_hit_colours(hits))
        [hit_colours] = parse_hit_colours(
            reloaded.search(colour_directory / "images" / QUERY_FILE, 1, swap=("red", name))
        )
    assert hit_colours == {"blue", "pink", "cyan"}
    model_copy.remove_label(name)
    assert reloaded.is_stale and reloaded.refresh() and name not in reloaded.labels


def test_invalid_label_operations_change_nothing(model_copy):
    model_copy.add_label("cyan")
    for invalid_call, message in [
        (lambda: model_copy.add_label("red"), "fitted with the label 'red'"),
        (lambda: model_copy.add_label(" "), "1 to 200 characters"),
        (lambda: model_copy.add_label("cyan", items=["nothing"]), "nothing"),
        (lambda: model_copy.remove_label("cian"), "Did you mean 'cyan'"),
        (lambda: model_copy.get_label_index("cyan"), "added after the fit"),
        (lambda: Model(model_copy.directory, read_only=True).add_label("pink"), "--collection"),
    ]:
        with pytest.raises(UserError, match=message):
            invalid_call()
    assert [*Model(model_copy.directory).added_labels] == ["cyan"]
    (model_copy.directory / "labels" / "manifest.json").write_text("{")
    with pytest.raises(UserError, match="add its labels again"):
        Model(model_copy.directory)


def test_label_commands_use_external_collection(text_model, colour_directory, tmp_path):
    model_directory = text_model.directory
    collection_option = ("--collection", tmp_path / "collection")
    output_path = tmp_path / "scores.csv"
    item_options = [
        argument
        for item_id in find_ids_by_filename(text_model, "cyan")[::3]
        for argument in ("--item", item_id)
    ]
    result = invoke_command(
        "label", "add", model_directory, "sea", *item_options, *collection_option
    )
    assert "Added 'sea'" in result.stdout
    result = invoke_command("label", "show", model_directory, *collection_option)
    assert result.stdout.split()[3:] == ["sea", "7", "sea"]
    result = invoke_command(
        "search", model_directory, "--with", "sea", "--text", "pink", "--json", *collection_option
    )
    assert not result.stderr
    assert {"pink", "cyan"} < {*json.loads(result.stdout)[0]["file"].replace(".", "-").split("-")}
    invoke_command(
        "classify",
        model_directory,
        colour_directory / "images",
        "--out",
        output_path,
        "--explain",
        *collection_option,
    )
    assert output_path.read_text().splitlines()[0].endswith(",sea,explanation")
    with warnings.catch_warnings(action="always"):
        result = invoke_command("search", model_directory, "--with", "sea")
        assert "Warning: 'sea' is not a label" in result.stderr
    result = invoke_command("label", "remove", model_directory, "sea", *collection_option)
    assert result.exit_code == 0


def test_server_and_explorer_support_text_and_reload_labels(model_copy, page):
    with start_server(Model(model_copy.directory), "") as server_url:
        url = server_url.rstrip("/")

        def post_search(**body):
            return httpx.post(f"{url}/v1/search", json=body)

        assert "blue" in post_search(text="blue").json()["hits"][0]["file"]
        assert post_search().status_code == post_search(text="blue " * 11).status_code == 422
        assert "treated as free text" in post_search(**{"with": ["cyan"]}).json()["warnings"][0]
        model_copy.add_label("cyan")
        assert post_search(**{"with": ["cyan"]}).json()["warnings"] == []
        item_id = find_ids_by_filename(model_copy, QUERY_FILE)[0]
        assert "cyan" in httpx.get(f"{url}/v1/items/{item_id}").json()["probabilities"]

        page.goto(f"{url}/#tab=words")
        page.get_by_label("What the image shows").fill("red blue pink")
        page.keyboard.press("Enter")
        expect(first_hit := page.locator("#words .hit").first).to_contain_text(QUERY_FILE)
        first_hit.click()
        page.get_by_role("button", name="Edit", exact=True).click()
        page.get_by_label("With (free text)").fill("black")
        page.get_by_label("Instead of").fill("blue")
        page.keyboard.press("Enter")
        expect(page.locator("#edit .hit").first).to_contain_text("red-pink-black.png")
        expect(page.locator("#edit")).to_contain_text("'black' is not a label")


def test_unlabelled_refit_keeps_text_encoder_and_added_labels(colour_directory, tmp_path):
    directory = shutil.copytree(colour_directory, tmp_path / "copy")
    Model(directory / "run").add_label("sea", text="cyan")
    model = fit_colour_model(directory, labelled=False)
    query_path = directory / "images" / QUERY_FILE
    assert model.labels == ["sea"] and model.classify(query_path).shape == (1, 1)
    assert len(COLOUR_COMBINATIONS) == len(model.collection) and model.spaces == ["features"]
    assert "red" in parse_hit_colours(model.search(text="red"))[0]
    hits = model.search(query_path, 1, swap=("red", "sea"))
    assert parse_hit_colours(hits) == [{"blue", "pink", "cyan"}]


def test_model_without_text_encoder_supports_labels_and_examples(model, paths, tmp_path):
    red_targets = model.collection.items.labels.to_dense([model.get_label_index("red")])[:, 0]
    hits = model.search(with_labels="red", k=160)
    is_labelled_red = [hit.columns["colour"] == "red" for hit in hits]
    expected = [True] * (red_targets == 1).sum() + [False] * (red_targets == -1).sum()
    assert is_labelled_red == expected
    predicted = model.classify(paths)[:, model.get_label_index("red")]
    assert hits[0].score == pytest.approx(predicted[red_targets == 1].max(), abs=1e-4)
    with pytest.raises(UserError, match="has no text encoder"):
        model.search(text="a moth")
    with pytest.raises(UserError, match="Did you mean 'red'"):
        model.search(with_labels="rde")

    model_copy = Model(model.directory, tmp_path / "collection")
    with pytest.raises(UserError, match="pass a few example images"):
        model_copy.add_label("ruddy")
    model_copy.add_label("ruddy", [paths[row] for row in np.flatnonzero(red_targets == 1)[:8]])
    query_path = paths[np.flatnonzero(red_targets == 0)[0]]
    for space in ("z4", "features", "templates"):
        hit = model_copy.search(query_path, 1, with_labels="ruddy", space=space)[0]
        assert hit.probabilities["ruddy"] > 0.5
    swap = (model_copy.labels[0], model_copy.labels[1])
    assert model_copy.search(query_path, 1, swap=swap, space="features")


def test_few_shot_label_matches_logistic_regression(model, paths, tmp_path):
    """Average many trials, because one sample of eight examples varies by 0.1 or more."""
    model_copy, rng = Model(model.directory, tmp_path / "collection"), np.random.default_rng(0)
    features, trials = scale(model.embed(paths, "features").astype(float)), []
    for targets in [*model.collection.items.labels.to_dense(range(len(model.labels))).T] * 4:
        examples = rng.choice(np.flatnonzero(targets == 1), 8, replace=False)
        model_copy.add_label(f"trial {len(trials)}", [paths[row] for row in examples])
        trials.append((targets, examples))
    scores = []
    for (targets, examples), few_shot in zip(
        trials, model_copy.classify(paths).T[-len(trials) :], strict=True
    ):
        training_features = np.vstack([features[examples], features])
        baseline = LogisticRegression(class_weight="balanced", max_iter=1000)
        reference = baseline.fit(
            training_features, np.arange(len(training_features)) < 8
        ).predict_proba(features)[:, 1]
        test_rows = np.setdiff1d(np.flatnonzero(targets >= 0), examples)
        scores.append(
            [
                (
                    roc_auc_score(targets[test_rows], probabilities),
                    np.mean((probabilities > 0.5) == targets[test_rows]),
                )
                for probabilities in (few_shot[test_rows], reference[test_rows])
            ]
        )
    few_shot, reference = np.mean(scores, axis=0)
    assert (few_shot > reference - 0.05).all()

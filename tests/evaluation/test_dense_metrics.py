"""mIoU against scikit-learn, and mAP against pycocotools run in its usual way."""

import numpy as np
import pytest
import torch
from dense_models import build, pictures
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import accuracy_score, jaccard_score

import driftwise
from driftwise.data import Preprocessing
from driftwise.data.annotations import Objects
from driftwise.evaluation.box_metrics import BoxTally
from driftwise.evaluation.pixel_metrics import PixelTally
from driftwise.tasks import Segmentation, segmentation
from driftwise.tasks.detection import Boxes
from driftwise.tasks.placement import Placement


def test_miou_is_scikit_learns():
    random = np.random.default_rng(0)
    truths = [random.integers(-1, 5, size) for size in ((9, 7), (4, 12), (6, 6))] + [np.full((3, 3), -1)]
    # Class 6 is predicted and never true, and -1 is no answer.
    masks = [np.where(random.random(t.shape) < 0.6, t, random.integers(-1, 7, t.shape)) for t in truths]
    parts = [PixelTally().add(PixelTally.measure(torch.tensor(m), t)) for m, t in zip(masks, truths, strict=True)]
    tally = sum(parts, PixelTally())
    true, predicted = (np.concatenate([each.ravel() for each in side]) for side in (truths, masks))
    pair = true[true >= 0], predicted[true >= 0]
    assert tally.images == 4
    assert tally.accuracy == pytest.approx(100 * jaccard_score(*pair, labels=range(5), average="macro"))
    assert tally.measures["Pixel accuracy"] == pytest.approx(100 * accuracy_score(*pair))


def test_map_is_pycocotools():
    random, tally, true, found = np.random.default_rng(0), BoxTally(), [], []
    for image, (objects, guesses) in enumerate([(6, 30), (0, 5), (4, 0), (0, 0), (12, 500), (8, 40), (9, 25)]):
        sized = random.integers(5, 90, (objects, 4)).astype(float)
        labels, crowd = random.integers(0, 4, objects), random.random(objects) < 0.15
        near = random.integers(0, max(objects, 1), guesses)
        guessed = np.abs((sized[near] if objects else 30) + random.integers(-5, 6, (guesses, 4))).astype(float)
        named = np.where(random.random(guesses) < 0.8, labels[near] if objects else 0, random.integers(0, 6, guesses))
        scores = random.random(guesses).round(2).astype(np.float32)
        corners = [np.concatenate([each[:, :2], each[:, :2] + each[:, 2:]], 1) for each in (guessed, sized)]
        boxes = Boxes(*map(torch.tensor, (corners[0], named, scores)))
        tally += BoxTally().add(BoxTally.measure(boxes, Objects(corners[1], labels, crowd, np.zeros(objects, bool))))
        for box, label, is_crowd in zip(sized.tolist(), labels.tolist(), crowd.tolist(), strict=True):
            true.append({"id": len(true) + 1, "image_id": image, "category_id": label, "bbox": box})
            true[-1] |= {"iscrowd": is_crowd, "area": box[2] * box[3]}
        for box, label, score in zip(guessed.tolist(), named.tolist(), scores.tolist(), strict=True):
            found.append({"image_id": image, "category_id": label, "bbox": box, "score": score})
    coco, numbered = COCO(), [{"id": number} for number in range(7)]
    coco.dataset = {"info": {}, "images": numbered, "categories": numbered, "annotations": true}
    coco.createIndex()
    theirs = COCOeval(coco, coco.loadRes(found), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    assert 0.02 < theirs.stats[0] < 0.9
    assert list(tally.measures.values()) == pytest.approx(100 * theirs.stats[:3], abs=1e-9)


@pytest.mark.parametrize("hard_one_is_found", [True, False])
def test_a_difficult_object_counts_neither_way(hard_one_is_found):
    boxes = np.array([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    truth = Objects(boxes, np.zeros(2, int), np.zeros(2, bool), np.array([True, False]))
    found = Boxes(*(part[1 - hard_one_is_found :] for part in map(torch.tensor, (boxes, [0, 0], [0.9, 0.8]))))
    assert BoxTally().add(BoxTally.measure(found, truth)).accuracy == pytest.approx(100)


@pytest.mark.parametrize("kind", ["detr", "conditional_detr"])
def test_queries_become_the_boxes_that_transformers_makes_of_them(kind):
    import transformers

    adapter = driftwise.adapt(build(kind), "source")
    output = adapter(pictures(1))
    processor = getattr(transformers, type(build(kind)).__name__.replace("ForObjectDetection", "ImageProcessor"))()
    (theirs,) = processor.post_process_object_detection(output, 0, [(30, 50)])
    order = theirs["scores"].argsort(descending=True, stable=True)
    ours = adapter.task.located(output, Placement((30, 50), (16, 16), (16, 16)))
    torch.testing.assert_close(ours._asdict(), {name: value[order] for name, value in theirs.items()})


@pytest.mark.parametrize("mode", ["squash", "border", "within"])
@pytest.mark.parametrize("turned", [False, True])
def test_masks_and_boxes_come_back_in_the_images_own_pixels(mode, turned, monkeypatch):
    monkeypatch.setattr(segmentation, "_MOST_UPSAMPLED", 1)
    truth = np.zeros((20, 40), np.uint8)
    truth[4:12, 8:30], truth[14:, :6] = 1, 2
    truth = truth.T if turned else truth
    picture = Image.fromarray(255 * np.eye(3, dtype=np.uint8)[truth])
    preprocessing = Preprocessing((80, 120), mode=mode, interpolation="nearest")
    x, placement = preprocessing(picture), preprocessing.placement(picture)
    assert placement.input == x.shape[1:]
    assert np.array_equal(Segmentation().located(x[None], placement), truth)
    (top, left), (bottom, right) = x[1].nonzero()[0], x[1].nonzero()[-1] + 1
    box = placement.boxes_in_image(torch.tensor([left, top, right, bottom]).float())
    assert box.tolist() == pytest.approx([4, 8, 12, 30] if turned else [8, 4, 30, 12])

"""Miniatures of the benchmarks in their official layouts, quirks included.

Each function writes below a folder of benchmarks, source data too, and returns the path to read. An image's colour
tells its class, so a tiny model can learn it; each domain adds its own tint. Only the first few classes occur.
"""

import io
import json
import pickle
import zipfile

import numpy as np
from PIL import Image

from driftwise.data.corruptions import CORRUPTIONS, EXTRA_CORRUPTIONS

COLOURS = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200], [200, 200, 40], [40, 200, 200], [200, 40, 200]])
WNIDS = ("n01440764", "n01443537", "n01484850", "n01494475")  # Labels 0, 1, 2 and 4: the subset skips classes too.
CLAD_CLASSES = ("Pedestrian", "Cyclist", "Car", "Truck", "Tram", "Tricycle")
SHIFT_CLASSES = ("pedestrian", "car", "truck", "bus", "motorcycle", "bicycle")
DOMAINNET_CLASSES = ("aircraft_carrier", "ant", "bird", "The_Eiffel_Tower")  # Not in sorted order, as in the lists.


def pixels(label, size=(32, 32), tint=0, seed=0):
    noise = np.random.default_rng([label, tint, seed]).integers(-20, 21, (*size, 3))
    return (COLOURS[label % len(COLOURS)] + 2 * tint + noise).clip(0, 255).astype(np.uint8)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def _stack(labels, tint=0):
    return np.stack([pixels(int(label), tint=tint, seed=row) for row, label in enumerate(labels)])


def _clean_cifar(root, classes):
    folder = root / ("cifar-10-batches-py" if classes == 10 else "cifar-100-python")
    folder.mkdir(parents=True, exist_ok=True)
    files = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"] if classes == 10 else ["train", "test"]
    for name in files:
        labels = [row % 4 for row in range(40 if name == "train" else 8)]
        batch = {"data": _stack(labels).transpose(0, 3, 1, 2).reshape(-1, 3072)}
        batch |= {"labels": labels} if classes == 10 else {"fine_labels": labels, "coarse_labels": [7] * len(labels)}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    if classes == 100:
        (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": [f"kind{n}" for n in range(100)]}, protocol=2))


def _corrupted_cifar(root, classes, images):
    folder = root / f"CIFAR-{classes}-C"
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.arange(images, dtype=np.uint8) % 4
    np.save(folder / "labels.npy", np.tile(labels, 5))
    severities = np.concatenate([_stack(labels, tint=severity) for severity in range(5)])
    for number, name in enumerate((*CORRUPTIONS, *EXTRA_CORRUPTIONS)):
        np.save(folder / f"{name}.npy", severities + np.uint8(number))
    _clean_cifar(root, classes)
    return folder


def cifar10c(root, images=8):
    return _corrupted_cifar(root, 10, images)


def cifar100c(root, images=8):
    return _corrupted_cifar(root, 100, images)


def cifar101(root, images=12):
    folder = root / "CIFAR-10.1" / "datasets"
    folder.mkdir(parents=True, exist_ok=True)
    for version, count in (("v4", images + 1), ("v6", images)):
        labels = np.sort(np.arange(count, dtype=np.int32) % 4)
        np.save(folder / f"cifar10.1_{version}_data.npy", _stack(labels, tint=3))
        np.save(folder / f"cifar10.1_{version}_labels.npy", labels)
    _clean_cifar(root, 10)
    return folder.parent


def imagenetc(root, images=2):
    """`images` of each class, 224×224 as the source data is once cropped. The subset's list has half of them."""
    folder = root / "ImageNet-C"
    files = [
        (label, f"{wnid}/ILSVRC2012_val_{label * images + row + 1:08d}.JPEG")
        for label, wnid in enumerate(WNIDS)
        for row in range(images)
    ]
    for tint, name in enumerate((*CORRUPTIONS, "spatter")):
        for severity, own in ((5, files), (1, files[:1])):
            for row, (label, file) in enumerate(own):
                save(folder / name / str(severity) / file, pixels(label, (7, 7), tint, row).repeat(32, 0).repeat(32, 1))
    (folder / "imagenet_test_image_ids.txt").write_text("\n".join(file for _, file in files[::-2]))
    for label, wnid in enumerate(WNIDS):
        for row in range(3):
            image = pixels(label, (30 + 5 * row, 36), seed=row)
            save(root / "imagenet" / "train" / wnid / f"{wnid}_{row}.JPEG", image[..., 0] if row == 2 else image)
    return folder


def _scene(boxes, tint, size=(100, 240)):
    """A frame with a patch of its class's colour at each (label, x, y, width, height)."""
    frame = np.full((*size, 3), 90 + tint, np.uint8)
    for label, x, y, width, height in boxes:
        frame[y : y + height, x : x + width] = pixels(label, (height, width), tint, x)
    return frame


def cladc(root, timestamps=True):
    """Each sequence has four frames (the source eight) with three objects that count, listed out of time order."""
    folder = root / "SSLAD-2D" / "labeled"
    sequences = [("20191121", "Night"), ("20191111", "Night"), ("2019 1117", "Daytime"), ("20191117", "Night")]
    sequences += [("20191120", "Daytime"), ("20191111", "Daytime"), ("20191111", "Daytime"), ("50181015", "Daytime")]
    # In time order: the last, then the third and the second (as text, "10" is below "9"), then the first.
    moments = [("145960", "3_1"), ("12:00", "7_9"), (" 120000", "7_10"), ("1111523", "8_1")]
    images, annotations = [], []
    for tint, (date, period) in enumerate(sequences):
        for time, old_name in moments:
            id = len(images) + 1
            image = {"id": id, "file_name": f"HT_VAL_{id:06d}_SH_001.jpg", "height": 100, "width": 240}
            image |= {"period": period, "city": "Shanghai", "location": "Citystreet", "weather": "Clear"}
            if timestamps:
                image |= {"date": date, "time": time, "file_name_old": f"day{9 - id % 4}/cam_{old_name}.jpg"}
            images.append(image)
            boxes = [
                ((id + k) % 6, *box) for k, box in enumerate([(0, 0, 40, 30), (60, 30, 32, 32), (200, 60, 40, 40)])
            ]
            boxes += [(0, 110, 10, 40, 40), (1, 160, 10, 20, 20)]  # Dropped: one is not occluded, one is too small.
            save(folder / "val" / image["file_name"], _scene(boxes, tint))
            for (label, *box), occluded in zip(boxes, (1, -1, 2, 0, 1), strict=True):
                annotation = {"id": len(annotations) + 1, "image_id": id, "category_id": label + 1, "bbox": box}
                annotations.append(annotation | {"area": box[2] * box[3], "occluded": occluded, "iscrowd": 0})
    categories = [{"supercategory": name, "id": id, "name": name} for id, name in enumerate(CLAD_CLASSES, 1)]
    (folder / "annotations").mkdir(exist_ok=True)
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations" / "instance_val.json").write_text(json.dumps(content))
    return folder.parent


def shiftc(root):
    """Each condition has two frames (the source six) with three objects that count. They alternate in the file."""
    weathers = ("foggy", "rainy", "overcast", "cloudy", "clear")
    conditions = [(time, weather) for weather in weathers for time in ("night", "dawn/dusk", "daytime")]
    for split, scenes in (("train", conditions * 2 + conditions[-1:] * 4), ("val", conditions[-2:] * 2)):
        folder = root / "shift" / "discrete" / "images" / split / "front"
        folder.mkdir(parents=True, exist_ok=True)
        frames = []
        with zipfile.ZipFile(folder / "img.zip", "w") as archive:
            for number, (time, weather) in enumerate(scenes):
                places = [
                    (0, 0, 40, 30),
                    (60, 30, 32, 32),
                    (200, 60, 40, 40),
                    (160, 10, 31, 33),
                ]  # The last is too small.
                boxes = [((number + k) % 6, *box) for k, box in enumerate(places)]
                frame = {"name": f"{10 * number:08d}_img_front.jpg", "videoName": f"{number:04x}-beef"}
                encoded = io.BytesIO()
                Image.fromarray(_scene(boxes, conditions.index((time, weather)))).save(encoded, "JPEG")
                archive.writestr(f"{frame['videoName']}/{frame['name']}", encoded.getvalue())
                labels = [
                    {"category": SHIFT_CLASSES[label], "box2d": {"x1": x + 0.0, "y1": y, "x2": x + w, "y2": y + h}}
                    for label, x, y, w, h in boxes
                ]
                frames.append(frame | {"attributes": {"weather_coarse": weather, "timeofday_coarse": time}})
                frames[-1]["labels"] = labels
        frames.append({key: value for key, value in frames[-1].items() if key != "labels"})  # An empty road.
        config = {"imageSize": {"width": 240, "height": 100}, "categories": [{"name": name} for name in SHIFT_CLASSES]}
        (folder / "det_2d.json").write_text(json.dumps({"frames": frames, "config": config}))
    return root / "shift"


def core50(root, images=3):
    """`images` frames of the objects 1, 2, 3 and 10 in each of the eleven sessions."""
    folder = root / "core50_128x128"
    lines = {"train_batch_07_filelist.txt": [], "test_filelist.txt": []}
    for session in (11, 4, 2, 9, 1, 6, 5, 8, 3, 7, 10):
        for number in (1, 2, 3, 10):
            for frame in range(images):
                file = f"s{session}/o{number}/C_{session:02d}_{number:02d}_{frame:03d}.png"
                save(folder / file, pixels(number - 1, (16, 16), session, frame))
                name = "test_filelist.txt" if session in (3, 7, 10) else "train_batch_07_filelist.txt"
                lines[name].append(f"{file} {number - 1}\n")
    lists = root / "batches_filelists" / "NI_cum" / "run0"
    lists.mkdir(parents=True, exist_ok=True)
    for name, own in lines.items():
        (lists / name).write_text("".join(own))
    return folder


def domainnet126(root, images=3):
    """`images` of each class in each domain, in several sizes, and a class that the lists leave out."""
    folder = root / "domainnet-126"
    for tint, domain in enumerate(("real", "painting", "clipart", "sketch")):
        lines = []
        for label, name in enumerate((*DOMAINNET_CLASSES, "zigzag")):
            for row in range(images):
                file = f"{domain}/{name}/{domain}_{label + 1:03d}_{row + 1:06d}.jpg"
                save(folder / file, pixels(label, (20 + 4 * row, 24), 5 * tint, row))
                lines += [f"{file} {label}\n"] if name != "zigzag" else []
        (folder / f"{domain}_list.txt").write_text("".join(lines))
    return folder


ALL = {each.__name__: each for each in (cifar10c, cifar100c, cifar101, imagenetc, cladc, shiftc, core50, domainnet126)}

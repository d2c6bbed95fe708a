"""Write miniature copies of the benchmarks' directory layouts, with synthetic images."""

from fastvehicle.data.synthetic import render_vehicle


def _save_image(path, number, camera, shot=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    render_vehicle(number, camera, shot).save(path)


def _write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def write_veri(directory, train_count=8, test_count=5):
    items = {"train": [], "test": []}
    for number in range(1, train_count + test_count + 1):
        split = "train" if number <= train_count else "test"
        for camera in (1, 2, 3, 4):
            name = f"{number:04d}_c{camera:03d}_{number * camera:08d}_0.jpg"
            _save_image(directory / f"image_{split}" / name, number, camera)
            if split == "test" and camera < 3:
                _save_image(directory / "image_query" / name, number, camera)
            items[split].append(
                f'<Item imageName="{name}" vehicleID="{number:04d}" cameraID="c{camera:03d}" '
                f'colorID="{1 + number % 3}" typeID="{number % 4}"/>'
            )
    for split, lines in items.items():
        header = ['<?xml version="1.0" encoding="gb2312" ?>', "<TrainingImages><Items>"]
        text = "\r\n".join([*header, *lines[1:], "</Items></TrainingImages>"])
        (directory / f"{split}_label.xml").write_bytes(text.encode())
    (directory / "image_train" / "Thumbs.db").write_bytes(b"\0")


def write_vehicleid(directory):
    numbers_by_list = {
        "train_list": range(1, 10),
        "test_list_800": range(20, 25),
        "test_list_1600": range(22, 29),
        "test_list_2400": range(20, 29),
        "test_list_13164": range(20, 30),
    }
    for name, numbers in numbers_by_list.items():
        lines = []
        for number in numbers:
            for shot in range(3 + number % 2):
                stem = f"{10 * number + shot:07d}"
                _save_image(directory / "image" / f"{stem}.jpg", number, shot, shot)
                lines.append(f"{stem} {number}")
        _write_lines(directory / "train_test_split" / f"{name}.txt", lines)
    _write_lines(directory / "attribute" / "color_attr.txt", ["1 4", "2 0", "3 4"])


def write_veriwild(directory, new_release):
    info_lines = ["id/image;Camera ID;Time;Model;Type;Color"] if new_release else []
    lists = {"train": [], "query": [], "test": []}
    for number in range(1, 14):
        vehicle_type = "sedan" if number % 2 else "SUV"
        color = "white" if number % 3 else "red"
        for camera in range(4):
            stem = f"{number:05d}/{10 * number + camera:06d}"
            _save_image(directory / "images" / f"{stem}.jpg", number, camera)
            info_lines.append(f"{stem};{camera};2018-03-01 08:00:00;Brand X;{vehicle_type};{color}")
            test_split = "test" if camera else "query"
            split = "train" if number <= 8 else test_split
            lists[split].append(f"{stem}.jpg {(number - 1) % 8} {camera}" if new_release else stem)
    list_directory = directory / "train_test_split"
    suffix = "_id" if new_release else ""
    train_list_name = "train_list_start0.txt" if new_release else "train_list.txt"
    _write_lines(list_directory / "vehicle_info.txt", info_lines)
    _write_lines(list_directory / train_list_name, lists["train"])
    for size in (3000, 5000, 10000):
        _write_lines(list_directory / f"test_{size}{suffix}.txt", lists["test"])
        _write_lines(list_directory / f"test_{size}{suffix}_query.txt", lists["query"])


def write_cityflow(directory, new_release):
    """Write the release of 2019, or with `new_release` that of 2021, which has test cameras."""
    shots = {
        "train": [(n, camera, shot) for n in range(1, 16) for camera in (1, 2) for shot in (0, 1)],
        "query": [(n, 3, 0) for n in range(20, 24)],
        "test": [(n, camera, shot) for n in range(20, 24) for camera in (4, 5) for shot in (0, 1)],
    }
    for split, split_shots in shots.items():
        items = []
        tracks = {}
        for position, (number, camera, shot) in enumerate(split_shots, 1):
            name = f"{position:06d}.jpg"
            vehicle_attribute = f' vehicleID="{number:04d}"' if split == "train" else ""
            _save_image(directory / f"image_{split}" / name, number, camera, shot)
            items.append(f'<Item imageName="{name}"{vehicle_attribute} cameraID="c{camera:03d}" />')
            tracks[number, camera] = tracks.get((number, camera), "") + f"{name} "
        header = ['<?xml version="1.0" encoding="gb2312"?>', "<TrainingImages><Items>"]
        if new_release or split == "train":
            _write_lines(
                directory / f"{split}_label.xml", [*header, *items, "</Items></TrainingImages>"]
            )
        if split != "query":
            _write_lines(directory / f"{split}_track.txt", tracks.values())

"""One small source of each kind."""

import io
import tarfile

import h5py
import numpy as np
from PIL import Image

from tests.videos import write_video
from tests.write.folders import convert, write_images


def write_sources(root):
    write_images(root / "photos" / "train", range(12), classes=("cat", "a dog"))
    write_images(root / "photos" / "val", range(12, 16), classes=("cat", "a dog"))
    (root / "photos" / "train" / "cat" / ".hidden.png").write_bytes(b"not an image")
    write_images(root, range(5), classes=("left",))
    (root / "right").mkdir()
    for number in range(5):
        Image.new("L", (10, 8), number).save(root / "right" / f"{number}.png")
    (root / "tables").mkdir()
    (root / "tables" / "exact.csv").write_text("image,age\n" + "".join(f"../left/{n}.png,{n}\n" for n in range(5)))
    (root / "tables" / "stems.csv").write_text("image,age\n" + "".join(f"{n},{n}.5\n" for n in range(5)))
    rows = np.random.default_rng(0).random((24, 100, 70))
    np.save(root / "rows.npy", rows)
    np.save(root / "fortran.npy", np.asfortranarray(rows[:, :3, :2]))
    np.savez(root / "plain.npz", x=rows, label=np.arange(24) % 3)
    np.savez_compressed(root / "packed.npz", x=rows, label=np.arange(24) % 3)
    with h5py.File(root / "rows.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=(4, 100, 70), compression="gzip")
        file["y"] = rows[:, 0]
    (root / "videos").mkdir()
    for number in range(2):
        write_video(root / "videos" / f"{number}.mp4", range(4 + number))
    (root / "tars").mkdir()
    for shard in range(2):
        with tarfile.open(root / "tars" / f"{shard}.tar", "w") as tar:
            for number in range(3 * shard, 3 * shard + 3):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = 1
                tar.addfile(member, io.BytesIO(b"%d" % number))
    convert(root / "left", root / "dataset")
    return root

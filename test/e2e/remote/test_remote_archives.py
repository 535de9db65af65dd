"""--archives: what is unpacked, and that nothing is written outside the task's folder."""

import io
import shutil
import tarfile
import zipfile

from stores import Web, isolate, read_tree, submit


def member(name, kind=tarfile.REGTYPE, target="", mode=0o644):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode = kind, target, mode
    return info


def make_tar(*members, contents=b"echo ran\n"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for info in members:
            info.size = len(contents) if info.isreg() else 0
            archive.addfile(info, io.BytesIO(contents))
    return stream.getvalue()


def make_zip(name):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, "zipped\n")
    return stream.getvalue()


def test_archives_are_unpacked_inside_the_folder_or_not_at_all(cluster, monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("MONSOON_ARCHIVE_LIMIT", "1M")
    cluster.start(servers=0)
    victim = cluster.monsoon.write("outside/victim", "untouched")
    outside, link, twin = victim.parent, tarfile.SYMTYPE, tarfile.LNKTYPE
    climb = "../" * 20 + str(victim)[1:]

    with Web() as web:

        def unpack(archive, script, status):
            web.files["archive"] = archive
            flags = [f"--archives={web.url}/archive#in", "--", "sh", "-ec", script]
            number = cluster.run("submit", *flags).stdout.strip()
            cluster.run("wait", number, status=status)
            assert read_tree(outside) == {"victim": b"untouched"}
            return cluster.ask("status", number)["reason"]

        sound = make_tar(
            member("./", tarfile.DIRTYPE),
            member("./bin/tool é", mode=0o4755),
            member("bin/twin", twin, "bin/tool é"),
            member("short", link, "bin/twin"),
            member("replaced", link, str(victim)),
            member("replaced"),
        )
        checks = "test $(in/short) = ran; test ! -u in/bin/twin; test ! -L in/replaced"
        unpack(sound, checks, 0)
        unpack(make_zip("a/é"), "test $(cat in/a/é) = zipped", 0)

        for archive, cause in [
            (make_tar(member(climb)), '".."'),
            (make_zip(climb), '".."'),
            (make_tar(member(str(victim))), "absolute"),
            (make_tar(member("a", link, str(outside)), member("a/victim")), "through the link"),
            (make_tar(member("a", twin, str(victim))), "absolute"),
            (make_tar(member("a", link, str(outside)), member("b", twin, "a/victim")), "link"),
            (make_tar(member("a", tarfile.FIFOTYPE)), "neither a file"),
            (make_tar(member("a"), member("b"), contents=bytes(600_000)), "MONSOON_ARCHIVE_LIMIT"),
            (sound[: len(sound) // 2], "cannot unpack"),
            (b"not an archive", "format"),
        ]:
            assert cause in unpack(archive, "true", 1)


def test_an_archive_that_would_fill_the_disk_is_refused_at_once(cluster, monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("MONSOON_ARCHIVE_LIMIT", "100000T")
    cluster.start(servers=0)
    info = member("large")
    info.size = 2 * shutil.disk_usage(tmp_path).total
    (tmp_path / "in.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    assert "the disk can spare" in submit(cluster, "--archives=in.tar", "--", "true", status=1)

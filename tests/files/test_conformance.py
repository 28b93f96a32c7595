import uuid

import pytest

import lanewise as lw
from lanewise.testing.conformance import FileSystemConformance
from tests.files.plain import Plain


class TestLocal(FileSystemConformance):
    @pytest.fixture
    def root(self, tmp_path):
        return str(tmp_path)


class TestFileUri(FileSystemConformance):
    @pytest.fixture
    def root(self, tmp_path):
        return tmp_path.as_uri()


class TestPlugin(FileSystemConformance):
    @pytest.fixture
    def root(self, registrations):
        lw.files.register_file_system("plain", Plain)
        return "plain://root"


class TestFsspecLocal(FileSystemConformance):
    @pytest.fixture
    def root(self, tmp_path):
        return f"local://{tmp_path}"


class TestFsspecMemory(FileSystemConformance):
    implicit_directories = True

    @pytest.fixture
    def root(self, cache):
        lw.files.create_directory(root := f"memory://{uuid.uuid4()}")
        yield root
        lw.files.delete_recursively(root)


class TestGcsEmulator(FileSystemConformance):
    implicit_directories = True

    @pytest.fixture
    def root(self, emulator):
        return "gs://bucket"


class TestGcsFakeWithCache(FileSystemConformance):
    implicit_directories = True

    @pytest.fixture
    def root(self, gcs, cache):
        lw.files.create_directory("gs://bucket/root")
        return "gs://bucket/root"

"""A plugin with none of the members that core can supply. It logs each release."""

from lanewise.plugin_api import FileStat, FileSystem, RandomAccessFile, WritableFile


class Reading(RandomAccessFile):
    def __init__(self, data, log):
        self.data, self.size, self.log = data, len(data), log

    def read_into(self, offset, target):
        target[:] = self.data[offset : offset + len(target)]
        return len(target)

    def close(self):
        self.log.append("reader")


class Writing(WritableFile):
    def __init__(self, data, log):
        self.data, self.log = data, log

    def append(self, data):
        self.data += data
        return len(data)

    def close(self):
        self.log.append("writer")


class Plain(FileSystem):
    def __init__(self, scheme, log=None):
        super().__init__(scheme)
        self.entries, self.log = {"root": None}, [] if log is None else log

    def stat(self, path):
        if path not in self.entries:
            raise FileNotFoundError
        return FileStat(len(self.entries[path] or b""), self.entries[path] is None)

    def open_random_access(self, path):
        return Reading(self.entries[path], self.log)

    def open_writable(self, path):
        self.entries[path] = bytearray()
        return self.open_appendable(path)

    def open_appendable(self, path):
        return Writing(self.entries.setdefault(path, bytearray()), self.log)

    def children(self, path):
        parts = [other.rpartition("/") for other in self.entries]
        return [name for parent, _, name in parts if parent == path]

    def create_directory(self, path):
        self.entries[path] = None

    def delete_file(self, path):
        if self.entries.pop(path, path) == path:
            raise FileNotFoundError

    delete_directory = delete_file

    def rename(self, source, target):
        self.entries[target] = self.entries.pop(source)

    def close(self):
        self.log.append("system")

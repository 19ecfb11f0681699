"""Removes training documents that are exact duplicates of documents in a given validation or test split."""

from collections.abc import Iterable, Iterator

from xxhash import xxh3_128

from runner.data.text.documents import Document


class DuplicateFilter:
    """Its memory grows with the number of held-out documents, and not with the training text."""

    def __init__(self) -> None:
        self.held_out_hashes: set[bytes] = set()
        self.duplicate_count = 0

    def record_held_out(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Yield `documents` unchanged, and record their hashes."""
        for document in documents:
            if document_hash := _hash_document(document):
                self.held_out_hashes.add(document_hash)
            yield document

    def remove_duplicates(self, documents: Iterable[Document]) -> Iterator[Document]:
        for document in documents:
            if self.held_out_hashes and _hash_document(document) in self.held_out_hashes:
                self.duplicate_count += 1
            else:
                yield document


def _hash_document(document: Document) -> bytes | None:
    """Return None for a blank document, which produces no tokens."""
    hasher, is_blank = xxh3_128(), True
    for part in document:
        hasher.update(part.encode())
        is_blank = is_blank and not part.strip()
    return None if is_blank else hasher.digest()

"""Find the lines of a file that answer a question: roughly by their vectors, and then closely with a reranker."""

import argparse
from pathlib import Path

import numpy as np

import relume

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, help="a passage on each line")
parser.add_argument("question")
parser.add_argument("-m", "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="an embedder")
parser.add_argument("-r", "--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
arguments = parser.parse_args()

passages = [line for line in arguments.file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
if not passages:
    parser.error(f"{arguments.file} has no text")

embedder = relume.TextEmbeddingPipeline(arguments.model, normalize=True)
cosines = np.array(embedder.embed_documents(passages)) @ embedder.embed_query(arguments.question)
nearest = [passages[index] for index in np.argsort(-cosines)[:20]]

reranker = relume.TextRerankPipeline(arguments.reranker, top_n=3)
for index, score in reranker.rerank(arguments.question, nearest):
    print(f"{score:.3f} {nearest[index]}")

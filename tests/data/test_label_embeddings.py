import numpy as np
import pytest

from tuner.data import embeddings
from tuner.errors import BadInput

CLASSES = ["cat", "sea_lion", "T-shirt"]


def test_word_vectors_are_looked_up_and_averaged_over_a_name_s_words(tmp_path):
    lines = ["5 2", "cat 1 0", "dog 9 9", "sea 0 2", "lion 2 2", "T-shirt 0 1", ""]
    path = tmp_path / "words.vec"
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    (array,) = embeddings.load_embeddings([str(path)], CLASSES).arrays
    assert array.tolist() == [[1, 0], [1, 2], [0, 1]]
    with pytest.raises(BadInput, match="no line for the class 'sea horse'"):
        embeddings.load_embeddings([str(path)], ["cat", "sea horse"])


def test_an_array_needs_a_row_for_each_class(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((2, 5)))
    with pytest.raises(BadInput, match="each of 3 classes"):
        embeddings.load_embeddings([str(tmp_path / "rows.npy")], CLASSES)


def test_a_hugging_face_model_embeds_the_class_names(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "sea", "lion", "t", "shirt"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(
        tmp_path
    )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        tmp_path
    )
    (array,) = embeddings.load_embeddings([str(tmp_path)], [*CLASSES, "Sea Lion"]).arrays
    assert array.shape == (4, 8)
    assert len(np.unique(array, axis=0)) == 3
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(BadInput, match="safetensors"):
        embeddings.load_embeddings([str(tmp_path)], CLASSES)

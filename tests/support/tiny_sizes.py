"""What the tiny models' configs share."""

WINDOW = 24
ORIGINAL_CONTEXT = 32
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}

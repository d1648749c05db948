import pytest


@pytest.fixture(scope="session")
def smollm2():
    """The tokens of a sentence, and the eager model's logits."""
    import torch
    import transformers

    from fixtures.pretrained import TEXT, Logits

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return ids, Logits(name).eval()(ids)

# Trains the recipe that `shardline init --from` writes for NER, with three seeds, on the NCBI disease corpus (US National
# Library of Medicine, public domain), in Sampo Pyysalo's CoNLL conversion.
#
#   snakemake --cores 2 --configfile config/examples/ncbi-recipe.yaml

datasets:
  ncbi:
    format: conll
    splits:
      train:
        url: https://raw.githubusercontent.com/spyysalo/ncbi-disease/5a266c6fc76fb2b5184cfa397ff0a5ecdb133aec/conll/train.tsv
        sha256: 5f87b0de649eccff21e6d6e49e304aace808056ecae55225ea31602192517be9
      validation:
        url: https://raw.githubusercontent.com/spyysalo/ncbi-disease/5a266c6fc76fb2b5184cfa397ff0a5ecdb133aec/conll/devel.tsv
        sha256: b4e1e7efcc2a35047bf2f3d281648357470e674f555d4a26a0049ac37d59cc61
      test:
        url: https://raw.githubusercontent.com/spyysalo/ncbi-disease/5a266c6fc76fb2b5184cfa397ff0a5ecdb133aec/conll/test.tsv
        sha256: 8f088ce45dc4746592188f9e69de3d89d87f3bb8f0ed8c4a287d018123fa148d

runs:
  recipe:
    model: {name: sentence-transformers/all-MiniLM-L6-v2}
    task:
      kind: ner
      decode_type: span
      end_subword: last
      word_dropout: 0.1
      letter_case: true
      adversarial_epsilon: 0.08
    data: {datasets: [ncbi]}
    batching: {global_batch_size: 16, cutoff_len: 256}
    training: {epochs: 12, learning_rate: 3e-4, head_learning_rate: 2e-3, layer_decay: 0.8}
    sweep: {seeds: [0, 1, 2]}

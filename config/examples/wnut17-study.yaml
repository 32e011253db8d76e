# A whole study on WNUT-17 (Derczynski, Nichols, van Erp and Limsopatham, 2017; CC BY 4.0): a cross-validation, a
# learning curve, and a published model. docs/guides/study.md explains it.
#
#   snakemake --cores 2 --configfile config/examples/wnut17-study.yaml

datasets:
  wnut:
    format: conll
    splits:
      train:
        url: https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603/wnut17train.conll
        sha256: 731820e13f71af324c6b55a1575ec2ce59fbaa2a0806f8f0400b98d56cd6a7a5
      validation:
        url: https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603/emerging.dev.conll
        sha256: e053b752b8155113ca66e7db08af5f2f5f43ab993694e4774f1ec5bad42312d8
      test:
        url: https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603/emerging.test.annotated
        sha256: 2aa79b764e56ec9264a1b30fdd9b70195bd00ff400b62edd8f399d5f13c178f0

runs:
  full: &recipe
    model: {name: sentence-transformers/all-MiniLM-L6-v2}
    task: {kind: ner, constrained: true}
    data: {datasets: [wnut], folds: 5}
    batching: {global_batch_size: 16, cutoff_len: 256}
    training: {epochs: 4, learning_rate: 2e-4, head_learning_rate: 2e-3}
  curve:
    <<: *recipe
    data: {datasets: [wnut]}
    sweep:
      grid: {data.datasets.wnut.max_samples: [400, 1000, 2500]}
      seeds: [0, 1]
  conll-model:
    model: {name: dslim/bert-base-NER}
    task: {kind: ner, label_map: {PER: person, LOC: location, ORG: corporation, MISC: null}}
    data: {datasets: [wnut]}
    batching: {cutoff_len: 256}
    training: {max_steps: 0}

# Workers in LSF jobs. Copy this file, and set the values that your site requires.
kind: lsf
cores: 4  # for each job, with one worker on each
memory: 16GB  # for each job
walltime: "04:00"  # a job that reaches it is replaced
min_jobs: 1
max_jobs: 16
# queue: normal
# account: my-project
# interface: ib0  # the network between the nodes
# directives:  # extra lines for the header of the job script
#   - -R "rusage[mem=4000]"
# setup:  # shell lines to run before the workers start
#   - module load python

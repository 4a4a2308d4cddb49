# Workers in Grid Engine jobs. Copy this file, and set the values that your site requires.
kind: sge
cores: 1  # for each job, with one worker on each
memory: 8GB  # for each job
walltime: "04:00:00"  # a job that reaches it is replaced
min_jobs: 1
max_jobs: 64
# queue: all.q
# account: my-project
# interface: ib0  # the network between the nodes
# directives:  # extra lines for the header of the job script
#   - -pe smp 4  # needed with cores: 4; the name is your site's
# setup:  # shell lines to run before the workers start
#   - module load python
